"""These tests run the scheduler and the prefix cache on a fake model.

Its KV for each position is a hash of the text up to there, so any wrong page shows.
"""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.disk_cache import DiskCache, DiskCacheConfig
from ntx_gds.kvcache.pages import CachedSequence, PagePool
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.kvcache.state_checkpoints import CheckpointPolicy
from ntx_gds.planner.capacity import Capacity
from ntx_gds.report import Reporter
from ntx_gds.scheduler.scheduler import Scheduler

CONTEXT = 96


@dataclass(eq=False)
class FakeRequest:
    token_ids: list
    remaining_tokens: int
    output_ids: list = field(default_factory=list)
    sequence: CachedSequence = field(default_factory=CachedSequence)
    cached_tokens: int = 0

    @property
    def finished(self):
        return self.remaining_tokens == 0


class FakeStates:
    """Stands in for `RecurrentStates`. A state is the hash of the text too."""

    def __init__(self, num_slots):
        self.slots = np.zeros((num_slots, 1), np.int64)

    def empty_host_state(self):
        return np.zeros(8, np.uint8)

    def read(self, slot):
        return self.slots[slot].view(np.uint8).copy()

    def write(self, state, slot):
        self.slots[slot] = state.view(np.int64)

    def advance(self, sequence, hashes):
        """Checks the state from which a pass starts, and takes the snapshots that it asks for."""
        if sequence.length:
            assert self.slots[sequence.state_slot] == hashes[sequence.length - 1]
        self.slots[sequence.state_slot] = hashes[-1]
        while sequence.snapshots:
            length, state = sequence.snapshots.popitem()
            assert sequence.length < length <= len(hashes)
            state.view(np.int64)[:] = hashes[length - 1]


class FakeStorage:
    """Stands in for `KVStorage`, with one integer in each KV slot."""

    can_move_pages = True
    page_bytes = 8 * PAGE_SIZE

    def __init__(self, num_pages, states):
        self.pages = np.zeros((num_pages, PAGE_SIZE), np.int64)
        self.states = states

    def identity(self):
        return b"model"

    def copy(self, source, page):
        self.pages[page] = self.pages[source]

    def read(self, page):
        return self.pages[page].view(np.uint8).copy()

    def write(self, data, page):
        self.pages[page] = data.view(np.int64)


class FakeEngine:
    """Runs passes of the fake model, which is recurrent if there is a checkpoint policy."""

    def __init__(self, max_seqs, shared_pages=0, spill_pages=0, disk_cache=None, policy=None):
        self.capacity = Capacity(CONTEXT, max_seqs, 0, shared_pages, 0)
        num_pages = self.capacity.pages
        self.pool = PagePool(num_pages, max_seqs if policy else 0)
        self.storage = FakeStorage(num_pages, FakeStates(max_seqs) if policy else None)
        self.prefix_cache = PrefixCache(self.pool, self.storage, spill_pages, disk_cache, policy)
        self.scheduler = Scheduler(self.prefix_cache, self.capacity, on_release=None)
        self.total_rows = 0

    @property
    def busy(self):
        return bool(self.scheduler.waiting or self.scheduler.running)

    def add(self, prompt, max_tokens):
        request = FakeRequest(list(prompt), max_tokens)
        self.scheduler.waiting.append(request)
        return request

    def step(self):
        self.scheduler.schedule()
        num_rows = sum(self._forward(request) for request in self.scheduler.running)
        assert 0 < num_rows <= self.capacity.rows
        self.total_rows += num_rows
        self.scheduler.finish_pass()

    def finish(self):
        while self.busy:
            self.step()
        assert self.prefix_cache.available_pages == self.capacity.pages

    def prefill(self, prompt):
        """Runs a prompt alone. Returns how many of its tokens were cached."""
        request = self.add(prompt, max_tokens=1)
        self.finish()
        return request.cached_tokens

    def _forward(self, request):
        """Checks the request's cached KV, writes the rest and adds a token. Returns its rows."""
        sequence = request.sequence
        num_tokens = len(request.token_ids)
        num_cached = sequence.length
        hashes = [hash(tuple(request.token_ids[: end + 1])) for end in range(num_tokens)]
        kv_slots = [sequence.kv_slot(position) for position in range(num_tokens)]
        kv = self.storage.pages.reshape(-1)
        assert num_cached < num_tokens
        assert kv[kv_slots[:num_cached]].tolist() == hashes[:num_cached]

        kv[kv_slots[num_cached:]] = hashes[num_cached:]
        if self.storage.states:
            self.storage.states.advance(sequence, hashes)
        sequence.length = num_tokens

        token = hashes[-1] % 3
        request.output_ids.append(token)
        request.token_ids.append(token)
        request.remaining_tokens -= 1
        return num_tokens - num_cached


def random_prompt(rng, earlier_requests):
    """Continues a prefix of an earlier request, which often ends at or near a page boundary."""
    prefix = []
    if earlier_requests:
        earlier = rng.choice(earlier_requests)
        prefix = earlier.token_ids[: rng.choice([rng.randrange(80), 16, 32, 33])]
    suffix = rng.choices(range(3), k=rng.choice([0, 1, 7, 40]))
    return (prefix + suffix)[:90] or [1]


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("recurrent", [False, True])
def test_every_sequence_sees_its_own_text_and_every_page_comes_back(recurrent, seed, tmp_path):
    rng = random.Random(seed)
    disk_cache = None
    if seed % 6 == 0:
        disk_cache = DiskCache(DiskCacheConfig(tmp_path, rng.choice([20_000, 200_000])), Reporter())
    policy = None
    if recurrent:
        policy = CheckpointPolicy(rng.choice([0, 1, 4, 64]), for_turns=rng.random() < 0.7)
    engine = FakeEngine(
        max_seqs=rng.choice([1, 3, 12]),
        shared_pages=rng.choice([0, 10, 30]),
        spill_pages=rng.choice([0, 2, 40]),
        disk_cache=disk_cache,
        policy=policy,
    )

    requests = []
    for _ in range(120):
        if rng.random() < 0.5:
            prompt = random_prompt(rng, requests)
            requests.append(engine.add(prompt, rng.randint(1, CONTEXT - len(prompt))))
        if requests and rng.random() < 0.1:
            cancelled = rng.choice(requests)
            cancelled.remaining_tokens = 0
            engine.scheduler.remove(cancelled)
        if engine.busy:
            engine.step()
    engine.finish()

    assert all(request.finished for request in requests)
    assert not any(request.sequence.pages for request in requests)
    engine.prefix_cache.clear()
    assert sorted(engine.pool.free_pages) == list(range(engine.capacity.pages))
    assert len(engine.pool.free_state_slots) == (engine.capacity.sequences if recurrent else 0)


def test_a_common_prefix_is_computed_and_stored_once_even_within_one_pass():
    engine = FakeEngine(max_seqs=8, shared_pages=100)
    for number in range(8):
        engine.add([*range(64), 100 + number], max_tokens=2)
    engine.step()
    assert len(engine.scheduler.running) == 8
    assert engine.total_rows == 64 + 8
    assert engine.capacity.pages - engine.prefix_cache.available_pages == 4 + 8


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 39, 40])
def test_a_prefix_is_reused_to_the_token(length):
    engine = FakeEngine(max_seqs=1)
    engine.prefill(range(40))
    assert engine.prefill([*range(length), 99, 99]) == length
    assert engine.prefill(range(length)) == length - 1


@pytest.mark.parametrize(("spill_pages", "cached_tokens"), [(0, 16), (2, 48), (9, 79)])
def test_prefixes_spill_to_ram_within_its_budget_and_lose_their_ends_first(
    spill_pages, cached_tokens
):
    engine = FakeEngine(max_seqs=1, spill_pages=spill_pages)
    engine.prefill(range(80))
    engine.prefill(range(100, 195))
    assert engine.prefill(range(80)) == cached_tokens


def test_a_full_cache_preempts_the_newest_request_and_resumes_it():
    engine = FakeEngine(max_seqs=3, shared_pages=9)
    requests = [engine.add([token] * 10, max_tokens=80) for token in range(3)]
    oldest = requests[0]
    while not oldest.finished:
        engine.step()
        assert oldest in engine.scheduler.running or oldest.finished
    engine.finish()
    assert engine.scheduler.preemptions
    assert [len(request.output_ids) for request in requests] == [80] * 3


def test_a_preempted_recurrent_state_is_resumed_while_its_pages_last():
    def total_rows(max_checkpoints):
        policy = CheckpointPolicy(max_checkpoints)
        engine = FakeEngine(max_seqs=3, shared_pages=9, spill_pages=40, policy=policy)
        for token in range(3):
            engine.add([token] * 10, max_tokens=80)
        engine.finish()
        assert engine.scheduler.preemptions
        return engine.total_rows

    rows_without_recomputing = 3 * (10 + 79)
    assert total_rows(max_checkpoints=4) == rows_without_recomputing
    assert total_rows(max_checkpoints=0) > rows_without_recomputing


def test_a_batch_job_saves_a_checkpoint_where_its_prompts_diverge():
    engine = FakeEngine(max_seqs=1, policy=CheckpointPolicy(max_checkpoints=1))
    cached_tokens = [engine.prefill([*range(50), 100 + number, 0]) for number in range(4)]
    assert cached_tokens == [0, 0, 50, 50]

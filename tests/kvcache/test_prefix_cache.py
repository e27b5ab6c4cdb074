"""Admission and the prefix tree, over a cache whose entries are a hash of the text that led to them."""

import random
from types import SimpleNamespace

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


class Answer(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__

    @property
    def finished(self):
        return self.remaining_tokens == 0


class States:
    """A state is the hash of the text too."""

    def __init__(self, slots):
        self.slots = np.zeros((slots, 1), np.int64)

    def blank(self):
        return np.zeros(8, np.uint8)

    def read(self, slot):
        return self.slots[slot].view(np.uint8).copy()

    def write(self, state, slot):
        self.slots[slot] = state.view(np.int64)

    def advance(self, sequence, hashes):
        assert not sequence.length or self.slots[sequence.state_slot] == hashes[sequence.length - 1]
        self.slots[sequence.state_slot] = hashes[-1]
        while sequence.snapshots:
            length, state = sequence.snapshots.popitem()
            assert sequence.length < length <= len(hashes)
            state.view(np.int64)[:] = hashes[length - 1]


class Machine:
    """It is its own page mover."""

    is_usable, page_bytes = True, 8 * PAGE_SIZE

    def __init__(self, sequences, pages, spill=0, store=None, saving=None):
        self.capacity = Capacity(CONTEXT, sequences, 0, pages, 0)
        self.cache = np.zeros((self.capacity.pages, PAGE_SIZE), np.int64)
        self.pool = PagePool(self.capacity.pages, sequences if saving else 0)
        self.states = States(sequences) if saving else None
        self.prefixes = PrefixCache(self.pool, self, spill, store, saving)
        self.queue, self.rows = Scheduler(self.prefixes, self.capacity, None), 0

    def identity(self):
        return b"model"

    def copy(self, source, page):
        self.cache[page] = self.cache[source]

    def read(self, page):
        return self.cache[page].view(np.uint8).copy()

    def write(self, data, page):
        self.cache[page] = data.view(np.int64)

    def add(self, prompt, room):
        answer = Answer(
            token_ids=list(prompt),
            output_ids=[],
            remaining_tokens=room,
            sequence=CachedSequence(),
            cached_tokens=0,
        )
        self.queue.waiting.append(answer)
        return answer

    def step(self):
        self.queue.schedule()
        entries, before = self.cache.reshape(-1), self.rows
        for each in self.queue.running:
            sequence, wanted = (
                each.sequence,
                [hash(tuple(each.token_ids[: n + 1])) for n in range(len(each.token_ids))],
            )
            places = [sequence.kv_slot(place) for place in range(len(wanted))]
            assert sequence.length < len(wanted)
            assert entries[places[: sequence.length]].tolist() == wanted[: sequence.length]
            entries[places[sequence.length :]] = wanted[sequence.length :]
            if self.states:
                self.states.advance(sequence, wanted)
            self.rows += len(wanted) - sequence.length
            sequence.length, each.remaining_tokens = len(wanted), each.remaining_tokens - 1
            each.output_ids.append(wanted[-1] % 3)
            each.token_ids.append(each.output_ids[-1])
        assert 0 < self.rows - before <= self.capacity.rows
        self.queue.finish_pass()

    def finish(self):
        while self.queue.waiting or self.queue.running:
            self.step()
        assert self.prefixes.available == self.capacity.pages

    def known(self, prompt):
        answer = self.add(prompt, 1)
        self.finish()
        return answer.cached_tokens


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("recurrent", [False, True])
def test_every_sequence_sees_its_own_text_and_every_page_comes_back(recurrent, seed, tmp_path):
    rng = random.Random(seed)
    store = (
        DiskCache(DiskCacheConfig(tmp_path, rng.choice([20_000, 200_000])), Reporter())
        if seed % 6 == 0
        else None
    )
    saving = CheckpointPolicy(rng.choice([0, 1, 4, 64]), rng.random() < 0.7) if recurrent else None
    machine = Machine(
        rng.choice([1, 3, 12]), rng.choice([0, 10, 30]), rng.choice([0, 2, 40]), store, saving
    )
    answers = []
    for _ in range(120):
        if rng.random() < 0.5:
            start = (
                rng.choice(answers).token_ids[: rng.choice([rng.randrange(80), 16, 32, 33])]
                if answers
                else []
            )
            prompt = (start + rng.choices(range(3), k=rng.choice([0, 1, 7, 40])))[:90] or [1]
            answers.append(machine.add(prompt, rng.randint(1, CONTEXT - len(prompt))))
        if answers and rng.random() < 0.1:
            (cancelled := rng.choice(answers)).remaining_tokens = 0
            machine.queue.remove(cancelled)
        if machine.queue.waiting or machine.queue.running:
            machine.step()
    machine.finish()
    assert not any(each.remaining_tokens or each.sequence.pages for each in answers)
    machine.prefixes.clear()
    assert sorted(machine.pool.free) == list(range(machine.capacity.pages))
    assert len(machine.pool.free_slots) == recurrent * machine.capacity.sequences


def test_a_common_prefix_is_read_and_stored_once_even_within_one_pass():
    machine = Machine(8, 100)
    for number in range(8):
        machine.add([*range(64), 100 + number], 2)
    machine.step()
    assert len(machine.queue.running) == 8 and machine.rows == 64 + 8
    assert machine.capacity.pages - machine.prefixes.available == 4 + 8


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 39, 40])
def test_a_prefix_is_reused_to_the_token(length):
    machine = Machine(1, 0)
    machine.known(range(40))
    assert machine.known([*range(length), 99, 99]) == length
    assert machine.known(range(length)) == length - 1


@pytest.mark.parametrize(("spill", "kept"), [(0, 16), (2, 48), (9, 79)])
def test_prefixes_spill_to_ram_within_its_budget_and_lose_their_ends_first(spill, kept):
    machine = Machine(1, 0, spill)
    machine.known(range(80))
    machine.known(range(100, 195))
    assert machine.known(range(80)) == kept


def test_a_full_cache_preempts_the_latest_and_resumes_it():
    machine = Machine(3, 9)
    answers = [machine.add([number] * 10, 80) for number in range(3)]
    while answers[0].remaining_tokens:
        machine.step()
        assert answers[0] in machine.queue.running or not answers[0].remaining_tokens
    machine.finish()
    assert machine.queue.preemptions and [len(each.output_ids) for each in answers] == [80] * 3


def test_a_preempted_state_is_taken_up_again_while_its_pages_last():
    def rows(saving):
        machine = Machine(3, 9, 40, saving=saving)
        for number in range(3):
            machine.add([number] * 10, 80)
        machine.finish()
        assert machine.queue.preemptions
        return machine.rows

    assert rows(CheckpointPolicy(4)) == 3 * (10 + 79) < rows(CheckpointPolicy(0))


def test_a_job_saves_a_state_where_its_prompts_part():
    machine = Machine(1, 0, saving=CheckpointPolicy(1))
    assert [machine.known([*range(50), 100 + number, 0]) for number in range(4)] == [0, 0, 50, 50]

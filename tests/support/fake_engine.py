"""Runs the scheduler and the prefix cache on a fake model.

Its KV for each position is a hash of the text up to there, so any wrong page shows.
"""

from dataclasses import dataclass, field

import numpy as np

from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.kvcache.disk_loader import DiskLoader
from ntx_gds.kvcache.pages import CachedSequence, PagePool
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.planner.capacity import Capacity
from ntx_gds.sampling.prompt_scores import PromptScores
from ntx_gds.scheduler.scheduler import Scheduler
from tests.support.fake_storage import FakeStorage

CONTEXT = 96


def fake_score(tokens):
    """Returns the log-probability of the last token, as a whole number that FP32 holds exactly."""
    return -float(hash(tuple(tokens)) % 10_000)


class FakeCapacity(Capacity):
    """Cuts a prompt at the budget however little is left, so a short one takes many passes."""

    @property
    def rows(self):
        return self.prefill_rows + self.sequences - 1

    def next_pass_rows(self, num_tokens):
        return min(num_tokens, self.prefill_rows)


@dataclass(eq=False)
class FakeRequest:
    token_ids: list
    remaining_tokens: int
    output_ids: list = field(default_factory=list)
    sequence: CachedSequence = field(default_factory=CachedSequence)
    cached_tokens: int = 0
    prompt_scores: PromptScores | None = None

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

    def advance(self, sequence, hashes, check=True):
        """Checks the state from which a pass starts, and takes the snapshots that it asks for."""
        if check and sequence.length:
            assert self.slots[sequence.state_slot] == hashes[sequence.length - 1]
        self.slots[sequence.state_slot] = hashes[-1]
        for length in [length for length in sequence.snapshots if length <= len(hashes)]:
            assert length > sequence.length
            sequence.snapshots.pop(length).view(np.int64)[:] = hashes[length - 1]


class FakeEngine:
    """Runs passes of the fake model, which is recurrent if there is a checkpoint policy."""

    def __init__(
        self,
        max_seqs,
        shared_pages=0,
        spill_pages=0,
        disk_cache=None,
        policy=None,
        *,
        context=CONTEXT,
        budget=CONTEXT,
        windows=(),
        **idle_options,
    ):
        self.capacity = FakeCapacity(context, max_seqs, 0, shared_pages, budget, windows=windows)
        num_pages = self.capacity.pages
        num_slots = max_seqs if policy else 0
        self.pool = PagePool(num_pages, num_slots, windows=windows, max_rows=self.capacity.rows)
        self.storage = FakeStorage(num_pages, FakeStates(max_seqs) if policy else None, windows)
        self.prefix_cache = PrefixCache(
            self.pool, self.storage, spill_pages, disk_cache, policy, **idle_options
        )
        loader = DiskLoader(self.prefix_cache, disk_cache) if disk_cache else None
        self.scheduler = Scheduler(self.prefix_cache, self.capacity, None, loader)
        self.total_rows = 0

    @property
    def busy(self):
        return bool(self.scheduler.waiting or self.scheduler.running)

    def add(self, prompt, max_tokens, score_prompt=False):
        request = FakeRequest(list(prompt), max_tokens)
        if score_prompt:
            request.prompt_scores = PromptScores(prompt, num_top=0)
        self.scheduler.add(request)
        return request

    def step(self, cancelled=()):
        """Runs a pass, halfway through which some requests are cancelled. Returns its schedule."""
        if self.prefix_cache.saver:
            self.prefix_cache.saver.pump()
        scheduled = self.scheduler.schedule(max_disk_wait_s=0 if self.scheduler.running else 0.05)
        if self.prefix_cache.disk_cache and not scheduled.requests:
            return scheduled

        self.prefix_cache.give_back_memory()
        self.storage.start_pass(self.pool.free_pages)
        dropped = []
        if scheduled.prompt_spans:
            dropped = self.scheduler.droppable(scheduled.requests, cancelled.__contains__)
        lengths_before = {request: request.sequence.length for request in dropped}
        num_rows = 0
        for request in scheduled.requests:
            span = scheduled.prompt_spans.get(request)
            end = span.stop if span else len(request.token_ids)
            num_rows += end - request.sequence.length
            if request in dropped:
                self._spoil(request.sequence, end)
            else:
                self._forward(request, end)
        assert 0 < num_rows <= self.capacity.rows
        self.total_rows += num_rows

        if dropped:
            self.scheduler.take_back(lengths_before)
        self.scheduler.finish_pass()
        for request in cancelled:
            self.cancel(request)
        return scheduled

    def cancel(self, request):
        request.remaining_tokens = 0
        self.scheduler.remove(request)

    def finish(self):
        while self.busy:
            self.step()
        assert self.prefix_cache.available_pages == self.capacity.pages

    def close(self):
        """Shuts down cleanly, if there is a disk cache."""
        if self.prefix_cache.disk_cache:
            self.prefix_cache.saver.flush()
            self.prefix_cache.disk_cache.close()

    def prefill(self, prompt):
        """Runs a prompt alone. Returns how many of its tokens were cached."""
        request = self.add(prompt, max_tokens=1)
        self.finish()
        return request.cached_tokens

    def _forward(self, request, end):
        """Checks the request's cached KV, and writes more. After its last token, it adds one."""
        sequence = request.sequence
        num_cached = sequence.length
        hashes = [hash(tuple(request.token_ids[: position + 1])) for position in range(end)]
        assert num_cached < end
        self.storage.check(sequence, hashes, num_cached)

        self.storage.store(sequence, hashes[num_cached:], num_cached)
        if self.storage.states:
            self.storage.states.advance(sequence, hashes)
        if request.prompt_scores:
            self._score(request, range(num_cached, end))
        sequence.length = end
        if end < len(request.token_ids):
            return

        token = hashes[-1] % 3
        request.output_ids.append(token)
        request.token_ids.append(token)
        request.remaining_tokens -= 1

    def _score(self, request, span):
        """Fills the scores that the span's rows give. All the earlier ones must be known."""
        scores = request.prompt_scores
        scores.borrow_rows()
        for position in range(scores.num_rows, min(span.stop, scores.total_rows)):
            assert position in span
            scores.add_row(TopLogits([], [], 0.0), fake_score(request.token_ids[: position + 2]))

    def _spoil(self, sequence, end):
        """Leaves rubbish wherever rows that are dropped halfway may have written."""
        self.storage.store(sequence, [-1] * (end - sequence.length), sequence.length)
        if self.storage.states:
            self.storage.states.advance(sequence, [-1] * end, check=False)
        sequence.length = end

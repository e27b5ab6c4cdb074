"""The scheduler decides which rows the next pass computes. It makes no device calls."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ntx_gds.kvcache.disk_loader import DiskLoader
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.planner.capacity import Capacity
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.scheduler.prefill_budget import PrefillBudget, pages_to_finish
from ntx_gds.scheduler.queues import RequestQueues
from ntx_gds.scheduler.scoring import Lenders

IsCancelled = Callable[[GenerationRequest], bool]


class ScheduledPass(NamedTuple):
    """Says what one pass computes.

    Attributes:
        requests: All that take part, in the order of their rows. The decoding ones come first, and
            a shared page is written before it is read.
        prompt_spans: The positions that the pass computes of each prompt.
    """

    requests: list[GenerationRequest]
    prompt_spans: dict[GenerationRequest, range]


class Scheduler:
    """Gives each decoding request a row in every pass, and prompts the pass's token budget.

    When KV pages run out, it preempts the request that arrived last. `on_release` is called for
    each request that finishes, is cancelled or is preempted. With a `disk_loader`, a request keeps
    its place in the queue until its pages have come from the disk.
    """

    def __init__(
        self,
        prefix_cache: PrefixCache,
        capacity: Capacity,
        on_release: Callable[[GenerationRequest], None] | None,
        disk_loader: DiskLoader | None = None,
    ) -> None:
        self._prefix_cache = prefix_cache
        self._capacity = capacity
        self._on_release = on_release
        self._disk_loader = disk_loader
        self._queues = RequestQueues()
        self._lenders = Lenders()
        # No waiting request can start until one comes or goes. To ask again in every pass would
        # take time in proportion to the prompts' length.
        self._is_stuck = False
        self.waiting = self._queues.waiting
        self.running = self._queues.running
        self.prefilling = self._queues.prefilling
        self.preemptions = 0

    def add(self, request: GenerationRequest) -> None:
        if request.prompt_scores:
            self._lenders.add(request.prompt_scores)
        self._queues.add(request)
        self._is_stuck = False

    def remove(self, request: GenerationRequest) -> None:
        """Takes a request out of whichever queue holds it, if any does."""
        if request in self.running:
            self._release(request)
        elif self._disk_loader:
            self._disk_loader.forget(request.sequence)
        if request.prompt_scores:
            request.prompt_scores.abandon()
        self._queues.discard(request)
        self._is_stuck = False

    def schedule(self, max_disk_wait_s: float = 0.0) -> ScheduledPass:
        """Chooses the rows of the next pass, and gives their requests the KV pages for them."""
        self._preempt_until_pages_suffice()
        decoding = [request for request in self.running if request not in self.prefilling]
        for request in decoding:
            self._prefix_cache.reserve(request.sequence, len(request.token_ids))

        has_free_sequence = len(self.running) < self._capacity.sequences
        may_admit = self.waiting and has_free_sequence and not self._is_stuck
        if not (self.prefilling or may_admit):
            return ScheduledPass(decoding, {})

        deadline = time.monotonic() + max_disk_wait_s
        budget = PrefillBudget(
            self._queues, self._prefix_cache, self._capacity, self._disk_loader, deadline
        )
        budget.spend()
        self._is_stuck = not (budget.spans or budget.waits_for_disk)
        return ScheduledPass([*decoding, *budget.spans], budget.spans)

    def droppable(
        self, requests: Sequence[GenerationRequest], is_cancelled: IsCancelled
    ) -> list[GenerationRequest]:
        """Returns those of a pass's requests whose rows the remaining layers can leave out.

        They are the cancelled prompts, but for those whose pages or scores others share. If every
        request is cancelled, the decoding ones go too, so that the pass ends.
        """
        cancelled = [request for request in requests if is_cancelled(request)]
        if len(cancelled) < len(requests):
            cancelled = [request for request in cancelled if request in self.prefilling]
        if not cancelled:
            return []

        relied_on: set[CachedSequence] = set()
        for request in self.prefilling:
            if request not in cancelled:
                relied_on |= self._relied_on_by(request, cancelled)
        droppable = []
        for request in reversed(cancelled):  # A reader's rows follow those of its writers.
            if request.sequence in relied_on:
                relied_on |= self._relied_on_by(request, cancelled)
            else:
                droppable.append(request)
        return droppable

    def take_back(self, lengths_before: Mapping[GenerationRequest, int]) -> None:
        """Undoes the rows that were dropped halfway through a pass. Call `finish_pass` next.

        Their requests wait again, until they are removed. What earlier passes wrote stays cached.
        """
        checkpoints = self._prefix_cache.checkpoints
        self._prefix_cache.abandon_rows(
            {request.sequence: length for request, length in lengths_before.items()}
        )
        for request in lengths_before:
            if checkpoints:
                checkpoints.keep_progress(request.sequence, request.token_ids)
            self._release(request)
            self._queues.put_back(request)

    def finish_pass(self) -> None:
        """Offers the pages that the pass has filled for reuse, and releases finished requests."""
        self._prefix_cache.finish_pass()
        for request in list(self.running):
            if request.finished:
                self.remove(request)
            else:
                self._prefix_cache.cache_full_pages(request.sequence, request.token_ids)

        checkpoints = self._prefix_cache.checkpoints
        for request in list(self.prefilling):
            if request.prompt_scores:  # It may have skipped its lender's rows, and had none itself.
                request.prompt_scores.borrow_rows()
            is_decoding = request.sequence.length == len(request.token_ids) - 1
            if is_decoding:
                self.prefilling.remove(request)
            if checkpoints and is_decoding:
                checkpoints.forget(request.sequence)
            elif checkpoints:
                checkpoints.save_progress(request.sequence)

    def _relied_on_by(
        self, request: GenerationRequest, others: Sequence[GenerationRequest]
    ) -> set[CachedSequence]:
        """Returns the sequences that write the request's pages, or lend it scores, in this pass."""
        sequences = self._prefix_cache.writers_for(request.sequence)
        scores = request.prompt_scores
        if scores and scores.lender and scores.num_rows < request.sequence.length:
            for other in others:
                if other.prompt_scores is scores.lender:
                    sequences.add(other.sequence)
        return sequences

    def _preempt_until_pages_suffice(self) -> None:
        """Sends the newest requests back to the queue, until all the others can sample a token.

        Their pages stay cached until others need them. What they have lost by then is recomputed.
        """
        pages_needed = [
            pages_to_finish(request, self._prefix_cache, self._capacity) for request in self.running
        ]
        while len(self.running) > 1 and sum(pages_needed) > self._prefix_cache.available_pages:
            pages_needed.pop()
            newest = self.running[-1]
            self._release(newest, preempted=True)
            self._queues.put_back(newest)
            self.preemptions += 1

    def _release(self, request: GenerationRequest, *, preempted: bool = False) -> None:
        if self._prefix_cache.checkpoints:
            self._prefix_cache.checkpoints.forget(request.sequence)
        self._prefix_cache.release(request.sequence, request.token_ids, preempted=preempted)
        if self._on_release:
            self._on_release(request)
        self._is_stuck = False

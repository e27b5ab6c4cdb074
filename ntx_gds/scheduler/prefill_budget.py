"""Divides one pass's token budget among the prompts, and starts the waiting ones that fit.

Prompts are served first come, first served, and the last one that gets rows is cut where the budget
ends. But first, short prompts that are behind long ones may take up to half of the budget.

A prompt gets KV pages only for the rows of this pass. The rest of its pages are *promised* to it:
no other prompt starts unless both could finish, so prompts do not preempt each other.
"""

from itertools import islice

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.disk_loader import DiskLoader
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.planner.capacity import Capacity
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.scheduler.queues import RequestQueues
from ntx_gds.scheduler.scoring import max_start
from ntx_gds.sizes import ceil_div

# A prompt is short beside one that is so many times as long. If the two then share the budget
# equally, the short one ends no later than it could otherwise have begun.
_SHORT_RATIO = 2
# The search for a prompt that can go ahead of others looks at so many.
_LOOK_AHEAD = 64


class PrefillBudget:
    """Schedules the prompts of one pass. Make it once the decoding requests have their pages.

    Attributes:
        spans: The positions that the pass computes of each prompt, in the order of its rows.
        waits_for_disk: A prompt that could have started is still being read from the disk cache.
    """

    def __init__(
        self,
        queues: RequestQueues,
        prefix_cache: PrefixCache,
        capacity: Capacity,
        disk_loader: DiskLoader | None,
        disk_deadline: float,
    ) -> None:
        self._queues = queues
        self._prefix_cache = prefix_cache
        self._capacity = capacity
        self._disk_loader = disk_loader
        self._disk_deadline = disk_deadline
        self._used_rows = 0
        # Finding a long prompt's cost takes time, and many may ask to overtake it.
        self._overtaken_pages: dict[GenerationRequest, int] = {}
        self.spans: dict[GenerationRequest, range] = {}
        self.waits_for_disk = False
        # Admission leaves these pages to the running requests.
        self._promised = {request: self._pages_to_keep(request) for request in queues.running}
        self._promised_pages = sum(self._promised.values())

    def spend(self) -> None:
        """Chooses the pass's prompts, and gives them the pages for their rows."""
        if self._disk_loader:
            for request in islice(self._queues.waiting, 1, self._capacity.sequences):
                if _may_use_disk(request):
                    self._disk_loader.look_ahead(request.sequence, request.token_ids)
        self._serve_short_prompts()
        self._serve_in_order()

    def _serve_short_prompts(self) -> None:
        candidates = self._queues.prompts() if self._free_sequences() else self._queues.prefilling
        prompts = list(islice(candidates, _LOOK_AHEAD))
        if len(prompts) < 2:
            return
        rows_left = {request: self._rows_left(request) for request in prompts}
        budget = self._capacity.token_budget
        if sum(rows_left.values()) <= budget:
            return

        short_prompts = []
        longest_ahead = 0
        for request, num_rows in rows_left.items():
            if _SHORT_RATIO * num_rows <= longest_ahead:
                short_prompts.append(request)
            longest_ahead = max(longest_ahead, num_rows)
        for request in sorted(short_prompts, key=rows_left.__getitem__):
            free_rows = budget // 2 - self._used_rows
            if free_rows <= 0:
                return
            self._serve(request, free_rows)

    def _serve_in_order(self) -> None:
        num_passed_over = 0
        for request in self._queues.prompts():
            free_rows = self._capacity.token_budget - self._used_rows
            if free_rows <= 0:
                return
            if request in self.spans:
                continue
            # However many wait ahead of it, a prompt that has started must go on.
            if num_passed_over < _LOOK_AHEAD or request in self._promised:
                self._serve(request, free_rows)
            if request not in self.spans:
                num_passed_over += 1

    def _serve(self, request: GenerationRequest, max_rows: int) -> None:
        """Gives the prompt up to so many rows, if it has started or can start."""
        sequence = request.sequence
        tokens = request.token_ids
        length_before = sequence.length
        if request in self._promised:
            self._prefix_cache.catch_up(sequence, tokens, max_start(request, self.spans))
        elif self._can_start(request, max_rows):
            self._prefix_cache.acquire_prefix(sequence, tokens, max_start(request, self.spans))
            self._queues.start(request)
        else:
            return
        if not self._queues.was_put_back(request):  # It would count the tokens that it computed.
            request.cached_tokens += sequence.length - length_before

        num_rows = min(len(tokens) - sequence.length, max_rows)
        if max_rows == self._capacity.token_budget:
            # A lone prompt is cut only where that changes no bit of its logits.
            num_rows = self._capacity.next_pass_rows(len(tokens) - sequence.length)
        end = sequence.length + num_rows
        if self._prefix_cache.pages_needed(sequence, end) <= self._prefix_cache.available_pages:
            self._prefix_cache.extend(sequence, tokens, end)
            self.spans[request] = range(sequence.length, end)
            self._used_rows += num_rows

        self._promised_pages -= self._promised.get(request, 0)
        self._promised[request] = self._pages_to_keep(request)
        self._promised_pages += self._promised[request]

    def _can_start(self, request: GenerationRequest, max_rows: int) -> bool:
        if self.waits_for_disk or not self._free_sequences():
            return False
        num_pages, num_rows = self._cost(request)
        if self._queues.running and num_pages > self._spare_pages():
            return False
        if request is not self._queues.waiting[0] and not self._may_overtake(num_pages):
            return False
        if num_rows > max_rows and self._awaits_checkpoint(request, num_rows):
            return False
        loader = self._disk_loader if _may_use_disk(request) else None
        if loader and not loader.load(request.sequence, request.token_ids, self._disk_deadline):
            self.waits_for_disk = True
            return False
        return True

    def _may_overtake(self, num_pages: int) -> bool:
        """Tells whether a prompt of so many pages may start before the first waiting request."""
        queues = self._queues
        first = queues.waiting[0]
        if first not in self._overtaken_pages:
            self._overtaken_pages[first], _ = self._cost(first)
        first_pages = self._overtaken_pages[first]
        spare_pages = self._spare_pages()
        if self._free_sequences() > 1 and first_pages + num_pages <= spare_pages:
            return True

        # It may delay the first. That is allowed only for as long as the first has to wait for an
        # older request anyway, so the delay ends. An answer that has begun is never delayed.
        if first.output_ids:
            return False
        if first_pages <= spare_pages:
            return queues.has_older(queues.prefilling, first)
        is_short = _SHORT_RATIO * num_pages <= first_pages
        return is_short and queues.has_older(queues.running, first)

    def _awaits_checkpoint(self, request: GenerationRequest, num_rows: int) -> bool:
        """Tells whether a running prompt is to save a recurrent state that would spare it rows."""
        checkpoints = self._prefix_cache.checkpoints
        if checkpoints is None:
            return False
        start = len(request.token_ids) - num_rows
        tokens = request.token_ids[: max_start(request, self.spans) + 1]
        return checkpoints.pending_length(tokens) > start

    def _rows_left(self, request: GenerationRequest) -> int:
        if request in self._promised:
            return len(request.token_ids) - request.sequence.length
        _, num_rows = self._cost(request)
        return num_rows

    def _cost(self, request: GenerationRequest) -> tuple[int, int]:
        """Returns the pages and the rows that a waiting request's whole prompt would take."""
        furthest = max_start(request, self.spans)
        num_pages, num_rows = self._prefix_cache.admission_cost(request.token_ids, furthest)
        return num_pages + self._headroom(request), num_rows

    def _free_sequences(self) -> int:
        return self._capacity.sequences - len(self._queues.running)

    def _spare_pages(self) -> int:
        return self._prefix_cache.available_pages - self._promised_pages

    def _pages_to_keep(self, request: GenerationRequest) -> int:
        num_pages = pages_to_finish(request, self._prefix_cache, self._capacity)
        return num_pages + self._headroom(request)

    def _headroom(self, request: GenerationRequest) -> int:
        """Counts the pages that stay free, so that no request is preempted right after a start."""
        free_in_last_page = -len(request.token_ids) % PAGE_SIZE
        tokens_to_store = request.remaining_tokens - 1  # The last token never enters the KV cache.
        return self._prefix_cache.num_groups if tokens_to_store > free_in_last_page else 0


def _may_use_disk(request: GenerationRequest) -> bool:
    """The disk cache has no scores, so its pages are of no use to a prompt that lacks those."""
    return request.prompt_scores is None or request.prompt_scores.is_complete


def pages_to_finish(
    request: GenerationRequest, prefix_cache: PrefixCache, capacity: Capacity
) -> int:
    """Counts the pages that a running request lacks to sample its next token."""
    num_tokens = len(request.token_ids)
    sequence = request.sequence
    pass_end = sequence.length + capacity.next_pass_rows(num_tokens - sequence.length)
    # A sliding window gives back as much as it takes in later passes.
    later_pages = ceil_div(num_tokens, PAGE_SIZE) - ceil_div(pass_end, PAGE_SIZE)
    return prefix_cache.pages_needed(sequence, pass_end) + later_pages

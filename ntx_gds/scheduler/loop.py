"""The engine loop runs every pass of `generate`, `chat`, `serve`, `batch` and `LLM`."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.disk_loader import DiskLoader
from ntx_gds.kvcache.legacy_pages import LegacyPages, legacy_key
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runner.stats import PhaseStats, Stopwatch
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.scheduler.progress import PromptProgress
from ntx_gds.scheduler.scheduler import IsCancelled, ScheduledPass, Scheduler
from ntx_gds.scheduler.scoring import score_prompts
from ntx_gds.scheduler.tree_pass import SampledTokens, TreePass
from ntx_gds.sizes import ceil_div
from ntx_gds.speculative.speculator import Speculator, bare_roots

# With no request running, a step waits this long for the disk cache, and then lets commands in.
_IDLE_DISK_WAIT_S = 0.05
# Otherwise it waits for this share of a pass, since a prompt that misses a streamed pass
# starts seconds later.
_DISK_WAIT_SHARE = 0.02


def _never(request: GenerationRequest) -> bool:
    return False


class EngineLoop:
    """Batches requests continuously: each pass schedules, runs the model and samples.

    Only the thread that loaded the model may call it. `EngineThread` serves other threads.
    A pass with any rows of a prompt counts as prefill, and verifies no draft tokens.
    """

    def __init__(
        self,
        runner: ModelRunner,
        speculator: Speculator | None,
        reporter: Reporter,
        prefix_cache: PrefixCache | None = None,
    ) -> None:
        capacity = runner.plan.capacity
        self.runner = runner
        self._speculator = speculator
        self._progress = PromptProgress(reporter)
        self._prefix_cache = prefix_cache or PrefixCache(runner.pages, runner.kv)
        on_release = speculator.release if speculator else None
        self._scheduler = Scheduler(self._prefix_cache, capacity, on_release, self._make_loader())
        self.waiting = self._scheduler.waiting
        self.running = self._scheduler.running
        self.max_seqs = capacity.sequences
        self.pages_total = capacity.pages
        self.prefill = PhaseStats()
        self.decode = PhaseStats()
        self.generated_tokens = 0

    @property
    def busy(self) -> bool:
        """Tells whether any request is unfinished."""
        return bool(self.waiting or self.running)

    @property
    def pages_in_use(self) -> int:
        """Counts the KV pages that requests hold, and not those that are only cached."""
        return self.pages_total - self._prefix_cache.available_pages

    @property
    def prompt_tokens_left(self) -> int:
        """Counts the tokens that the running requests have yet to prefill."""
        prefilling = self._scheduler.prefilling
        return sum(len(request.token_ids) - request.sequence.length for request in prefilling)

    @property
    def preemptions(self) -> int:
        return self._scheduler.preemptions

    @property
    def has_unsaved_pages(self) -> bool:
        """Tells whether `save_pages` should be called again, even if no pass is due."""
        saver = self._prefix_cache.saver
        return saver is not None and saver.has_work

    def save_pages(self) -> None:
        """Hands the disk cache as many pages as its write buffer has room for. It does not wait."""
        if self._prefix_cache.saver:
            self._prefix_cache.saver.pump()

    def flush_pages(self) -> None:
        """Hands the disk cache all the pages that are left. Call it last, since it blocks."""
        if self._prefix_cache.saver:
            self._prefix_cache.saver.flush()

    def add(self, request: GenerationRequest) -> None:
        """Queues a request, unless it has no token left to generate."""
        if not request.finished:
            self._scheduler.add(request)

    def cancel(self, request: GenerationRequest) -> None:
        """Finishes a request now. Its KV pages stay in the prefix cache."""
        request.abort()
        self._scheduler.remove(request)
        self._progress.end_unless_among(self._scheduler.prefilling)

    def run(
        self,
        wants_pass: Callable[[], bool],
        after_pass: Callable[[list[GenerationRequest]], None],
        is_cancelled: IsCancelled = _never,
    ) -> None:
        """Runs passes for as long as `wants_pass` returns true.

        `after_pass` gets the requests that took part in each pass. Both callbacks run between
        passes, so they may add and cancel requests. See `step` for `is_cancelled`.
        """
        while wants_pass():
            requests = self.step(is_cancelled)
            after_pass(requests)

    def complete(
        self, requests: Iterable[GenerationRequest], on_pass: Callable[[], None] | None = None
    ) -> None:
        """Runs the requests to their end, and calls `on_pass` after each pass.

        The first request that fails raises its error. No KV page stays cached afterwards.
        """

        def after_pass(advanced: list[GenerationRequest]) -> None:
            for request in advanced:
                if request.error:
                    raise request.error
            if on_pass:
                on_pass()

        for request in requests:
            self.add(request)
        try:
            self.run(lambda: self.busy, after_pass)
        finally:
            for request in [*self.waiting, *self.running]:
                self.cancel(request)
            self._prefix_cache.clear()

    def step(self, is_cancelled: IsCancelled = _never) -> list[GenerationRequest]:
        """Runs one pass. Returns the requests that took part, some of which may have finished.

        There is no pass if the only requests are waiting for the disk cache.

        A pass with prompts asks `is_cancelled` after each layer, and drops the prompts of which it
        is true. Those wait again, so the caller must `cancel` them before the next step.
        """
        self.save_pages()
        scheduled = self._scheduler.schedule(self._max_disk_wait_s())
        requests = scheduled.requests
        if not requests:
            return []
        self._prefix_cache.give_back_memory()
        tokens_before = _count_output_tokens(requests)
        if scheduled.prompt_spans:
            dropped = self._prefill(scheduled, is_cancelled)
        else:
            dropped = []
            self._decode(requests)
        self.generated_tokens += _count_output_tokens(requests) - tokens_before
        self._scheduler.finish_pass()
        self._progress.end_unless_among(self._scheduler.prefilling)
        return [request for request in requests if request not in dropped]

    def _max_disk_wait_s(self) -> float:
        if not self.running:
            return _IDLE_DISK_WAIT_S
        phase = self.prefill if self._scheduler.prefilling else self.decode
        return _DISK_WAIT_SHARE * phase.seconds / max(phase.passes, 1)

    def _make_loader(self) -> DiskLoader | None:
        disk_cache = self._prefix_cache.disk_cache
        if disk_cache is None:
            return None
        model = self.runner.model
        key = legacy_key(model, self.runner.kv)
        legacy = LegacyPages(key, model.dims, self.runner.kv, self._recompute) if key else None
        return DiskLoader(self._prefix_cache, disk_cache, legacy)

    def _recompute(self, sequence: CachedSequence, token_at: Mapping[int, int]) -> None:
        """Computes the KV at some positions of a sequence again, in passes of its own. Blocks."""
        positions = list(token_at)
        budget = self.runner.plan.capacity.token_budget
        for first in range(0, len(positions), budget):
            batch = Batch()
            for position in positions[first : first + budget]:
                sequence.length = position + 1
                batch.add_committed_rows(sequence, [token_at[position]])
            with self.prefill.one_pass(self.runner.weights, len(batch.tokens)):
                self.runner.forward(batch)
                self.runner.backend.sync()

    def _active_speculator(self) -> Speculator | None:
        speculator = self._speculator
        return speculator if speculator and speculator.is_active else None

    def _prefill(
        self, scheduled: ScheduledPass, is_cancelled: IsCancelled
    ) -> list[GenerationRequest]:
        """Computes a span of each prompt, and a token of each answer. Returns the dropped ones."""
        spans = scheduled.prompt_spans
        for request in spans:
            request.clock.start()
        lengths_before = {request: request.sequence.length for request in scheduled.requests}
        remaining = list(scheduled.requests)
        dropped: list[GenerationRequest] = []

        def after_layer(layers_done: int) -> list[CachedSequence]:
            num_layers = self.runner.model.n_layer
            self._progress.update(layers_done / num_layers)
            if layers_done == num_layers:  # There is no work left to save.
                return []
            cancelled = self._scheduler.droppable(remaining, is_cancelled)
            for request in cancelled:
                remaining.remove(request)
                dropped.append(request)
            return [request.sequence for request in cancelled]

        speculator = self._active_speculator()
        with self._progress.one_pass(spans), self.prefill.one_pass(self.runner.weights, 0):
            stopwatch = Stopwatch(self.runner.backend)
            tree_pass = TreePass(self.runner, bare_roots(scheduled.requests), spans)
            self.runner.forward(tree_pass.batch, after_layer)
            if dropped:
                tree_pass.forget(dropped)
            score_prompts(self.runner, tree_pass.batch, spans)
            tree_pass.sample()
            if speculator and remaining:
                speculator.after_target_pass(tree_pass.commit())
            # Scoring runs the LM head on every row, which says nothing about a tree's cost.
            is_typical = not dropped and not any(request.prompt_scores for request in spans)
            if speculator and is_typical:
                speculator.record_pass(len(tree_pass.batch.tokens), stopwatch)
            if dropped:
                self._scheduler.take_back({request: lengths_before[request] for request in dropped})
        self.prefill.tokens += sum(len(spans[request]) for request in spans.keys() - dropped)
        return dropped

    def _decode(self, requests: Sequence[GenerationRequest]) -> None:
        speculator = self._active_speculator()
        with self.decode.one_pass(self.runner.weights, 0):
            if speculator:
                sampled = self._draft_and_verify(requests, speculator)
            else:
                tree_pass = TreePass(self.runner, bare_roots(requests), {})
                self.runner.forward(tree_pass.batch)
                sampled = tree_pass.sample()
        self.decode.tokens += sum(len(tokens) for tokens in sampled.values())

    def _draft_and_verify(
        self, requests: Sequence[GenerationRequest], speculator: Speculator
    ) -> SampledTokens:
        max_nodes = self._reserve_tree_nodes(len(requests))
        trees = speculator.propose(requests, max_nodes)
        stopwatch = Stopwatch(self.runner.backend)
        tree_pass = TreePass(self.runner, trees, {})
        self.runner.forward(tree_pass.batch)
        sampled = tree_pass.sample()
        committed = tree_pass.commit()
        speculator.record_pass(len(tree_pass.batch.tokens), stopwatch)
        speculator.after_target_pass(committed)  # It is a cost of drafting, and not of the pass.
        speculator.record_cycle(trees, sampled)
        return sampled

    def _reserve_tree_nodes(self, num_requests: int) -> int:
        """Frees KV pages for draft trees. Returns how many nodes each request's tree may have.

        Draft tokens get only spare rows and pages, so they never preempt a request.
        """
        capacity = self.runner.plan.capacity
        page_pool = self.runner.pages
        max_nodes = min(capacity.tree_nodes, capacity.rows // num_requests)
        if page_pool.is_recurrent:
            max_nodes = min(max_nodes, 1 + page_pool.num_records // num_requests)

        num_groups = self._prefix_cache.num_groups
        pages_wanted = num_requests * num_groups * ceil_div(max_nodes, PAGE_SIZE)
        num_pages = min(self._prefix_cache.available_pages, pages_wanted)
        self._prefix_cache.ensure_free_pages(num_pages)
        kv_slots_per_request = num_pages // (num_requests * num_groups) * PAGE_SIZE
        return min(max_nodes, 1 + kv_slots_per_request)  # The root has its KV slot already.


def _count_output_tokens(requests: Sequence[GenerationRequest]) -> int:
    return sum(len(request.output_ids) for request in requests)

"""The speculator asks the drafters for trees, prunes them to the size that pays, and learns.

A *cycle* is one round of drafting, and the target's pass that verifies it. N-gram lookup and the
model drafter add to the same tree for each request. The target's pass gets the nodes with the
highest `path_prob` among all requests. Afterwards, the sampled tokens show how far each drafter's
probabilities can be trusted, and the time shows whether drafting pays (see tree_sizing.py).
"""

from collections.abc import Mapping, Sequence
from itertools import islice

from ntx_gds.planner import cpu_passes
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runner.stats import Stopwatch
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.speculative.draft_model import Committed, ModelDrafter
from ntx_gds.speculative.ngram import NgramIndex, add_ngram_drafts
from ntx_gds.speculative.tree import DraftSource, Node
from ntx_gds.speculative.tree_growth import GrowthBudget
from ntx_gds.speculative.tree_sizing import AcceptanceCalibration, TreeSizer

# These are the nodes to verify. The root is first, and parents come before their children.
Trees = dict[GenerationRequest, list[Node]]


def bare_roots(requests: Sequence[GenerationRequest]) -> Trees:
    """Returns the trees of a plain pass, which have no draft tokens."""
    return {request: [Node(request.token_ids[-1])] for request in requests}


class Speculator:
    """Proposes the trees for each decode pass of the target.

    With `fixed_size`, trees are as large as the runner's capacity allows, whatever they cost.
    With `only_while_streaming`, it is inactive while all the layers' weights are in VRAM.
    """

    def __init__(
        self,
        runner: ModelRunner,
        drafter: ModelDrafter | None,
        *,
        fixed_size: bool,
        only_while_streaming: bool = False,
    ) -> None:
        self._runner = runner
        self._drafter = drafter
        self._fixed_size = fixed_size
        self._only_while_streaming = only_while_streaming
        # Passes take far longer once the model streams, so each state has its own estimates.
        max_nodes = runner.plan.capacity.tree_nodes
        self._resident_sizer = TreeSizer(max_nodes, _steps(runner, is_streaming=False))
        self._streaming_sizer = TreeSizer(max_nodes, _steps(runner, is_streaming=True))
        self._calibrations: dict[DraftSource, AcceptanceCalibration] = {
            "lookup": AcceptanceCalibration(),
            "model": AcceptanceCalibration(),
        }
        self._ngram_indices: dict[GenerationRequest, NgramIndex] = {}
        # This times the current cycle, if its cost counts against drafting.
        self._cycle_stopwatch: Stopwatch | None = None

    @property
    def is_active(self) -> bool:
        """Tells whether the next pass should go through the speculator at all."""
        return self._is_streaming or not self._only_while_streaming

    @property
    def _is_streaming(self) -> bool:
        """Tells whether a decode pass would stream any of the layers' weights."""
        runner = self._runner
        if not runner.weights.is_streaming:
            return False
        # The floor may still lie above the scratch of a long pass, which a decode pass gives back.
        kv_bytes = runner.kv.pool_bytes(runner.pages.top)
        return runner.plan.streams_units_at(runner.plan.floor_for(kv_bytes))

    @property
    def _sizer(self) -> TreeSizer:
        return self._streaming_sizer if self._is_streaming else self._resident_sizer

    def release(self, request: GenerationRequest) -> None:
        """Forgets a request that has ended or was preempted."""
        self._ngram_indices.pop(request, None)
        if self._drafter:
            self._drafter.release(request)

    def after_target_pass(self, committed: Sequence[Committed]) -> None:
        """Shows the drafter what the target has committed. Call it right after each pass."""
        if self._drafter:
            self._drafter.after_target_pass(committed, may_draft=self._sizer.may_pay_next)

    def propose(self, requests: Sequence[GenerationRequest], max_nodes: int) -> Trees:
        """Drafts a tree of up to `max_nodes` for each request. Blocks."""
        sizer = self._sizer
        num_requests = len(requests)
        # Beside a streamed pass, n-gram lookup is free. On a resident model it is not, and a plain
        # pass must be timed first, since that is the one to beat.
        is_streamed = self._is_streaming
        may_beat_plain = sizer.drafting_pays and sizer.pass_times.has_timed(num_requests)
        self._cycle_stopwatch = None
        if not (self._fixed_size or is_streamed or may_beat_plain):
            return bare_roots(requests)
        if not self._fixed_size and sizer.needs_plain_timing(num_requests):
            return bare_roots(requests)

        roots = {request: Node(request.token_ids[-1]) for request in requests}
        # A pass samples one token beyond its tree, so the last token of an answer needs none.
        drafted = [request for request in requests if request.remaining_tokens > 1]
        if max_nodes == 1:
            drafted = []

        # What a prompt costs the drafters says nothing about a cycle, so it is not timed.
        for request in drafted:
            if request not in self._ngram_indices:
                self._ngram_indices[request] = NgramIndex(request.token_ids)
        drafter = self._drafter if sizer.drafting_pays else None
        ready = drafter.prepare(drafted) if drafter else ()

        is_free = is_streamed and not self._drafter
        if sizer.drafting_pays and not self._fixed_size and not is_free:
            self._cycle_stopwatch = Stopwatch(self._runner.backend)

        size_by_cost = not self._fixed_size and not sizer.pass_times.is_empty
        for request in drafted:
            add_ngram_drafts(
                roots[request],
                self._ngram_indices[request],
                max_depth=request.remaining_tokens - 1,
                calibration=self._calibrations["lookup"].factor,
            )
        if drafter and ready:
            budget = self._growth_budget(num_requests, size_by_cost=size_by_cost)
            drafter.grow({request: roots[request] for request in ready}, max_nodes, budget)

        trees = {
            request: list(islice(root.best_first(), max_nodes)) for request, root in roots.items()
        }
        if size_by_cost:
            return self._prune(trees)
        return trees

    def record_pass(self, num_rows: int, stopwatch: Stopwatch) -> None:
        """Notes how long a pass of the target took, unless set-up has distorted its time."""
        if stopwatch.is_typical():
            self._sizer.pass_times.record(num_rows, stopwatch.seconds())

    def record_cycle(
        self, trees: Trees, sampled: Mapping[GenerationRequest, Sequence[int]]
    ) -> None:
        """Ends a cycle. It notes which draft tokens were accepted, and what the cycle cost."""
        if self._fixed_size:
            return
        for request, nodes in trees.items():
            node = nodes[0]
            for token in sampled[request]:
                for source, draft_probs in node.draft_probs.items():
                    self._calibrations[source].update(draft_probs, token)
                if token in node.children:  # Only the last token can be missing.
                    node = node.children[token]

        stopwatch = self._cycle_stopwatch
        if stopwatch:
            self._sizer.record_cycle(
                num_requests=len(trees),
                num_rows=sum(len(nodes) for nodes in trees.values()),
                num_tokens=sum(len(tokens) for tokens in sampled.values()),
                seconds=stopwatch.seconds(),
                setup_s=stopwatch.setup_s(),
            )
        else:
            self._sizer.earn_retry_credit()

    def _growth_budget(self, num_requests: int, *, size_by_cost: bool) -> GrowthBudget:
        calibration = self._calibrations["model"].factor
        if not size_by_cost:
            return GrowthBudget(calibration)
        return GrowthBudget(
            calibration=calibration,
            min_path_prob=self._sizer.min_path_prob(num_requests),
            tok_s=self._sizer.tok_s(num_requests),
        )

    def _prune(self, trees: Trees) -> Trees:
        """Keeps the likeliest nodes of all the trees, as many as are worth their rows."""
        ranked: list[Node] = []
        for nodes in trees.values():
            ranked.extend(nodes)
        # A parent may tie with its child, and must then come first.
        ranked.sort(key=lambda node: (-node.path_prob, node.depth))
        path_probs = [node.path_prob for node in ranked]
        num_kept = self._sizer.nodes_to_verify(path_probs, num_requests=len(trees))
        kept = set(ranked[:num_kept])

        pruned = {}
        for request, nodes in trees.items():
            pruned[request] = [node for node in nodes if node in kept]
        return pruned


def _steps(runner: ModelRunner, *, is_streaming: bool) -> list[int]:
    """Lists the numbers of rows beyond which a pass loses the help of the CPU's cores."""
    plan = runner.plan
    backend = runner.backend
    # Experts may be in RAM at the lowest floor, and on disk at the highest, or in VRAM and in RAM.
    limits = {cpu_passes.expert_rows(plan, backend, floor) for floor in (0, plan.max_floor)}
    if is_streaming:
        limits.add(cpu_passes.unit_rows(plan, backend, plan.max_floor))
    return sorted(limits - {0})

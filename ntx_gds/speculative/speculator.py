"""Asks the drafters for each pass's trees, cuts them to the size that pays, and learns from the outcome."""

from collections.abc import Mapping, Sequence
from itertools import islice

from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runner.stats import Stopwatch
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.speculative.draft_model import Committed, GrowthBudget, ModelDrafter
from ntx_gds.speculative.ngram import add_lookups
from ntx_gds.speculative.tree import Node, Source
from ntx_gds.speculative.tree_sizing import AcceptanceCalibration, TreeSizer

Trees = dict[
    GenerationRequest, list[Node]
]  # the nodes to check: the root first, and parents before their children


def bare_roots(requests: Sequence[GenerationRequest]) -> Trees:
    return {request: [Node(request.token_ids[-1])] for request in requests}


class Speculator:
    """With `fixed`, trees are as large as the engine's capacity allows, whatever they cost."""

    def __init__(self, runner: ModelRunner, model: ModelDrafter | None, *, fixed: bool) -> None:
        self._runner, self._model, self._fixed = runner, model, fixed
        self._sizer = TreeSizer(runner.plan.capacity.tree_nodes)
        self._trust: dict[Source, AcceptanceCalibration] = {
            "lookup": AcceptanceCalibration(),
            "model": AcceptanceCalibration(),
        }
        self._cycle: Stopwatch | None = None  # of a cycle that must pay its way

    def admit(self, request: GenerationRequest) -> None:
        if self._model:
            self._model.admit(request)

    def release(self, request: GenerationRequest) -> None:
        if self._model:
            self._model.release(request)

    def follow(self, reads: Sequence[Committed]) -> None:
        if self._model:
            self._model.follow(reads)

    def propose(self, requests: Sequence[GenerationRequest], nodes: int) -> Trees:
        """No tree has more than `nodes`."""
        sizer, count, streamed = self._sizer, len(requests), self._runner.plan.placement.slots > 0
        # Beside a streamed pass lookup is free. On a resident model it is not, and a plain pass is the one to beat.
        if not (self._fixed or streamed or (sizer.pays and sizer.times.knows(count))):
            self._cycle = None
            return bare_roots(requests)
        on_account = sizer.pays and not self._fixed and (self._model or not streamed)
        self._cycle = Stopwatch(self._runner.backend) if on_account else None
        sized = bool(sizer.times) and not self._fixed
        trees = {
            each: list(islice(self._grow(each, count, sized).best_first(), nodes))
            for each in requests
        }
        if not sized:
            return trees
        ranked = sorted(
            (node for tree in trees.values() for node in tree),
            key=lambda n: (-n.path_prob, n.depth),
        )
        kept = set(ranked[: sizer.nodes_to_check([node.path_prob for node in ranked], count)])
        return {request: [node for node in tree if node in kept] for request, tree in trees.items()}

    def learn_pass(self, rows: int, watch: Stopwatch) -> None:
        if watch.is_typical():
            self._sizer.times.learn(rows, watch.seconds())

    def learn_tokens(self, trees: Trees, drawn: Mapping[GenerationRequest, Sequence[int]]) -> None:
        if self._fixed:
            return
        for request, (node, *_) in trees.items():
            for token in drawn[request]:
                for source, offers in node.draft_probs.items():
                    self._trust[source].learn(offers, token)
                if token in node.children:  # only the last can be missing
                    node = node.children[token]
        if cycle := self._cycle:
            self._sizer.learn(
                len(trees), sum(map(len, drawn.values())), cycle.seconds(), cycle.setup_s()
            )
        else:
            self._sizer.rest()

    def _grow(self, request: GenerationRequest, sequences: int, sized: bool) -> Node:
        root, depth, sizer = Node(request.token_ids[-1]), request.remaining_tokens - 1, self._sizer
        if depth:
            add_lookups(root, request.token_ids, depth, self._trust["lookup"].value)
        if depth and self._model and sizer.pays:
            costs = (sizer.least_chance(sequences), sizer.tok_s(sequences)) if sized else (0.0, 0.0)
            self._model.grow(root, request, depth, GrowthBudget(self._trust["model"].value, *costs))
        return root

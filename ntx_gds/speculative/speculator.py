"""Asks the drafters for each pass's trees, cuts them to the size that pays, and learns from the outcome."""

from collections.abc import Mapping, Sequence
from itertools import islice

from ntx_gds.runner.model_runner import Engine
from ntx_gds.runner.stats import Stopwatch
from ntx_gds.sampling.request import Generation
from ntx_gds.speculative.draft_model import Appetite, ModelDraft, Read
from ntx_gds.speculative.ngram import add_lookups
from ntx_gds.speculative.tree import Node, Source
from ntx_gds.speculative.tree_sizing import Sizer, Trust

Trees = dict[Generation, list[Node]]  # the nodes to check: the root first, and parents before their children


def bare_roots(generations: Sequence[Generation]) -> Trees:
    return {generation: [Node(generation.history[-1])] for generation in generations}


class Speculator:
    """With `fixed`, trees are as large as the engine's capacity allows, whatever they cost."""

    def __init__(self, engine: Engine, model: ModelDraft | None, *, fixed: bool) -> None:
        self._engine, self._model, self._fixed = engine, model, fixed
        self._sizer = Sizer(engine.plan.capacity.tree_nodes)
        self._trust: dict[Source, Trust] = {"lookup": Trust(), "model": Trust()}
        self._cycle: Stopwatch | None = None  # of a cycle that must pay its way

    def admit(self, generation: Generation) -> None:
        if self._model:
            self._model.admit(generation)

    def release(self, generation: Generation) -> None:
        if self._model:
            self._model.release(generation)

    def follow(self, reads: Sequence[Read]) -> None:
        if self._model:
            self._model.follow(reads)

    def propose(self, generations: Sequence[Generation], nodes: int) -> Trees:
        """No tree has more than `nodes`."""
        sizer, count, streamed = self._sizer, len(generations), self._engine.plan.placement.slots > 0
        # Beside a streamed pass lookup is free. On a resident model it is not, and a plain pass is the one to beat.
        if not (self._fixed or streamed or (sizer.pays and sizer.times.knows(count))):
            self._cycle = None
            return bare_roots(generations)
        on_account = sizer.pays and not self._fixed and (self._model or not streamed)
        self._cycle = Stopwatch(self._engine.backend) if on_account else None
        sized = bool(sizer.times) and not self._fixed
        trees = {each: list(islice(self._grow(each, count, sized).best_first(), nodes)) for each in generations}
        if not sized:
            return trees
        ranked = sorted((node for tree in trees.values() for node in tree), key=lambda n: (-n.chance, n.depth))
        kept = set(ranked[: sizer.nodes_to_check([node.chance for node in ranked], count)])
        return {generation: [node for node in tree if node in kept] for generation, tree in trees.items()}

    def learn_pass(self, rows: int, watch: Stopwatch) -> None:
        if watch.is_typical():
            self._sizer.times.learn(rows, watch.seconds())

    def learn_tokens(self, trees: Trees, drawn: Mapping[Generation, Sequence[int]]) -> None:
        if self._fixed:
            return
        for generation, (node, *_) in trees.items():
            for token in drawn[generation]:
                for source, offers in node.offers.items():
                    self._trust[source].learn(offers, token)
                if token in node.children:  # only the last can be missing
                    node = node.children[token]
        if cycle := self._cycle:
            self._sizer.learn(len(trees), sum(map(len, drawn.values())), cycle.seconds(), cycle.setup_s())
        else:
            self._sizer.rest()

    def _grow(self, generation: Generation, sequences: int, sized: bool) -> Node:
        root, depth, sizer = Node(generation.history[-1]), generation.room - 1, self._sizer
        if depth:
            add_lookups(root, generation.history, depth, self._trust["lookup"].value)
        if depth and self._model and sizer.pays:
            costs = (sizer.least_chance(sequences), sizer.tok_s(sequences)) if sized else (0.0, 0.0)
            self._model.grow(root, generation, depth, Appetite(self._trust["model"].value, *costs))
        return root

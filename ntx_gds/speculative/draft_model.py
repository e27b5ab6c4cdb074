"""Grows a tree with a draft model, best first: each level runs the likeliest nodes that have no children yet."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ntx_gds.backend.ops.core import Candidates
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.planner.tree_shape import SELF, SEPARATE, Style
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import Engine
from ntx_gds.runner.stats import Stopwatch
from ntx_gds.sampling.request import Generation
from ntx_gds.sampling.sampler import PENALTY_WINDOW
from ntx_gds.speculative.tree import Node

_CHILDREN = 16
_SHORTLIST = 32
_LEVEL_YIELD = 0.8  # the share of a frontier's chance that its children keep


class Appetite(NamedTuple):
    """When to stop growing. By default, only when nothing more could enter the tree."""

    trust: float = 1.0  # scales the draft's odds
    least_chance: float = 0.0  # of a node that is worth its row
    tok_s: float = 0.0  # what time is worth
    forced: bool = False  # for benchmarks: every level runs, each one deeper


class Read(NamedTuple):
    """What a pass has committed of one sequence."""

    generation: Generation
    rows: list[int]
    next_tokens: list[int]  # after each


class ModelDraft:
    """With the target as its `engine`, it runs the target's sketch on the target's own KV cache."""

    def __init__(self, engine: Engine, target: Engine, nodes: int, style: Style | None = None) -> None:
        self._engine, self._nodes, self._is_self = engine, nodes, engine is target
        self._style = style or (SELF if self._is_self else SEPARATE)
        self._vocabulary = min(each.model.dims.vocabulary for each in (engine, target))
        self._sequences: dict[Generation, CachedSequence] = {}
        self._level_s = 0.0

    def admit(self, generation: Generation) -> None:
        """Reads the prompt. The draft's cache shares no prefixes, so it may be full before the target's is."""
        if self._is_self:
            return
        self._sequences[generation] = sequence = CachedSequence()
        if self._engine.pages.has_room(sequence, len(generation.history) + self._nodes):
            self._catch_up(sequence, generation.history)
            self._engine.backend.compute.sync()

    def follow(self, reads: Sequence[Read]) -> None:
        """Called after each of the target's passes, while its hidden states are still there."""

    def release(self, generation: Generation) -> None:
        if sequence := self._sequences.pop(generation, None):
            self._engine.pages.truncate(sequence, 0)

    def grow(self, root: Node, generation: Generation, depth: int, appetite: Appetite) -> None:
        sequence = self._sequences.get(generation, generation.sequence)
        if not self._engine.pages.has_room(sequence, len(generation.history) + self._nodes):
            return
        levels, width = self._style.shape(self._nodes)
        numbers, waiting = {root: -1}, list[Node]()  # of nodes in the draft's own tree; nodes not yet run
        chances: list[float] = []  # a heap of the best, whose least a new node must beat
        frontier, logits = [root], self._start(sequence, root, generation, numbers)
        for level in range(levels):
            watch = Stopwatch(self._engine.backend)
            if level:
                logits = self._run(sequence, frontier, numbers)
            shortlists = self._engine.ops.candidates(logits, _SHORTLIST)
            for node, shortlist in zip(frontier, shortlists, strict=True):
                node.offers["model"] = self._odds(node, shortlist, generation)
                born = self._add_children(node, chances, appetite)
                waiting += (child for child in born if child.depth < depth)
            if level:
                self._level_s = watch.seconds()
            waiting.sort(key=lambda node: -node.chance)
            frontier, waiting = waiting[:width], [] if appetite.forced else waiting[width:]
            floor = self._floor(chances, appetite)
            frontier = [node for node in frontier if node.chance * appetite.trust >= floor]
            if _LEVEL_YIELD * appetite.trust * sum(node.chance for node in frontier) <= appetite.tok_s * self._level_s:
                break
        # Reading the accepted tokens again, in one pass, is as quick as moving their cache entries.
        self._engine.pages.truncate(sequence, len(generation.history) - self._is_self)

    def _start(self, sequence: CachedSequence, root: Node, generation: Generation, numbers: dict[Node, int]) -> Tensor:
        """The root's logits."""
        if self._is_self and self._engine.pages.is_recurrent:  # a committed token could not be taken back
            return self._run(sequence, [root], numbers)
        return self._engine.logits(self._catch_up(sequence, generation.history)[-1:])

    def _catch_up(self, sequence: CachedSequence, history: Sequence[int]) -> range:
        batch = Batch()
        tokens = [token if token < self._vocabulary else 0 for token in history[sequence.length :]]
        rows = batch.append(self._engine.pages, sequence, tokens)
        self._engine.forward(batch, sketch=self._is_self)
        return rows

    def _run(self, sequence: CachedSequence, frontier: Sequence[Node], numbers: dict[Node, int]) -> Tensor:
        self._engine.forward(self._batch_of(sequence, frontier, numbers), sketch=self._is_self)
        return self._engine.logits(range(len(frontier)))

    def _batch_of(self, sequence: CachedSequence, frontier: Sequence[Node], numbers: dict[Node, int]) -> Batch:
        batch, parents = Batch(), [numbers[node.parent] if node.parent else -1 for node in frontier]
        numbers.update({node: number for number, node in enumerate(frontier, len(sequence.lineages))})
        batch.grow_tree(self._engine.pages, sequence, [node.token for node in frontier], parents)
        return batch

    def _odds(self, node: Node, shortlist: Candidates, generation: Generation) -> dict[int, float]:
        """The likeliest first. They take in the penalty and the noise that the sampler will apply at this place."""
        if not math.isfinite(shortlist.log_total):
            return {}
        sampler, history = generation.sampler, generation.history
        tokens = shortlist.tokens
        scores = sampler.penalised(shortlist, history[-PENALTY_WINDOW:] + node.path())
        scores += sampler.noise(tokens, len(history) + node.depth)
        odds = np.exp((scores - scores.max()) / self._style.temperature)
        best = np.argsort(-odds)[:_CHILDREN]
        pairs = zip(tokens[best].tolist(), (odds[best] / odds.sum()).tolist(), strict=True)
        return {token: share for token, share in pairs if token < self._vocabulary}

    def _add_children(self, node: Node, chances: list[float], appetite: Appetite) -> list[Node]:
        born = []
        for token, odds in node.offers["model"].items():
            if (chance := node.chance * odds * appetite.trust) <= self._floor(chances, appetite):
                break
            born.append(node.child(token, chance))
            (heapq.heappush if len(chances) < self._nodes - 1 else heapq.heappushpop)(chances, chance)
        return born

    def _floor(self, chances: list[float], appetite: Appetite) -> float:
        full = len(chances) == self._nodes - 1 and not appetite.forced
        return max(appetite.least_chance, chances[0] if full else 0.0)

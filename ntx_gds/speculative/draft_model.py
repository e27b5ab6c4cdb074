"""Grows a tree with a draft model, best first: each level runs the likeliest nodes that have no children yet."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.planner.tree_shape import SELF, SEPARATE, TreeShape
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runner.stats import Stopwatch
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import PENALTY_WINDOW
from ntx_gds.speculative.tree import Node

_CHILDREN = 16
_SHORTLIST = 32
_LEVEL_YIELD = 0.8  # the share of a frontier's chance that its children keep


class GrowthBudget(NamedTuple):
    """When to stop growing. By default, only when nothing more could enter the tree."""

    trust: float = 1.0  # scales the draft's odds
    least_chance: float = 0.0  # of a node that is worth its row
    tok_s: float = 0.0  # what time is worth
    forced: bool = False  # for benchmarks: every level runs, each one deeper


class Committed(NamedTuple):
    """What a pass has committed of one sequence."""

    request: GenerationRequest
    rows: list[int]
    next_tokens: list[int]  # after each


class ModelDrafter:
    """With the target as its `engine`, it runs the target's sketch on the target's own KV cache."""

    def __init__(
        self, runner: ModelRunner, target: ModelRunner, nodes: int, style: TreeShape | None = None
    ) -> None:
        self._runner, self._nodes, self._is_self = runner, nodes, runner is target
        self._style = style or (SELF if self._is_self else SEPARATE)
        self._vocabulary = min(each.model.dims.vocab_size for each in (runner, target))
        self._sequences: dict[GenerationRequest, CachedSequence] = {}
        self._level_s = 0.0

    def admit(self, request: GenerationRequest) -> None:
        """Reads the prompt. The draft's cache shares no prefixes, so it may be full before the target's is."""
        if self._is_self:
            return
        self._sequences[request] = sequence = CachedSequence()
        if self._runner.pages.has_room(sequence, len(request.token_ids) + self._nodes):
            self._catch_up(sequence, request.token_ids)
            self._runner.backend.compute.sync()

    def follow(self, reads: Sequence[Committed]) -> None:
        """Called after each of the target's passes, while its hidden states are still there."""

    def release(self, request: GenerationRequest) -> None:
        if sequence := self._sequences.pop(request, None):
            self._runner.pages.truncate(sequence, 0)

    def grow(
        self, root: Node, request: GenerationRequest, depth: int, appetite: GrowthBudget
    ) -> None:
        sequence = self._sequences.get(request, request.sequence)
        if not self._runner.pages.has_room(sequence, len(request.token_ids) + self._nodes):
            return
        levels, n_embd = self._style.shape(self._nodes)
        numbers, waiting = (
            {root: -1},
            list[Node](),
        )  # of nodes in the draft's own tree; nodes not yet run
        chances: list[float] = []  # a heap of the best, whose least a new node must beat
        frontier, logits = [root], self._start(sequence, root, request, numbers)
        for level in range(levels):
            watch = Stopwatch(self._runner.backend)
            if level:
                logits = self._run(sequence, frontier, numbers)
            shortlists = self._runner.ops.top_logits(logits, _SHORTLIST)
            for node, shortlist in zip(frontier, shortlists, strict=True):
                node.draft_probs["model"] = self._odds(node, shortlist, request)
                born = self._add_children(node, chances, appetite)
                waiting += (child for child in born if child.depth < depth)
            if level:
                self._level_s = watch.seconds()
            waiting.sort(key=lambda node: -node.path_prob)
            frontier, waiting = waiting[:n_embd], [] if appetite.forced else waiting[n_embd:]
            floor = self._floor(chances, appetite)
            frontier = [node for node in frontier if node.path_prob * appetite.trust >= floor]
            if (
                _LEVEL_YIELD * appetite.trust * sum(node.path_prob for node in frontier)
                <= appetite.tok_s * self._level_s
            ):
                break
        # Reading the accepted tokens again, in one pass, is as quick as moving their cache entries.
        self._runner.pages.truncate(sequence, len(request.token_ids) - self._is_self)

    def _start(
        self,
        sequence: CachedSequence,
        root: Node,
        request: GenerationRequest,
        numbers: dict[Node, int],
    ) -> Tensor:
        """The root's logits."""
        if (
            self._is_self and self._runner.pages.is_recurrent
        ):  # a committed token could not be taken back
            return self._run(sequence, [root], numbers)
        return self._runner.logits(self._catch_up(sequence, request.token_ids)[-1:])

    def _catch_up(self, sequence: CachedSequence, history: Sequence[int]) -> range:
        batch = Batch()
        tokens = [token if token < self._vocabulary else 0 for token in history[sequence.length :]]
        rows = batch.append(self._runner.pages, sequence, tokens)
        self._runner.forward(batch, self_draft=self._is_self)
        return rows

    def _run(
        self, sequence: CachedSequence, frontier: Sequence[Node], numbers: dict[Node, int]
    ) -> Tensor:
        self._runner.forward(self._batch_of(sequence, frontier, numbers), self_draft=self._is_self)
        return self._runner.logits(range(len(frontier)))

    def _batch_of(
        self, sequence: CachedSequence, frontier: Sequence[Node], numbers: dict[Node, int]
    ) -> Batch:
        batch, parents = Batch(), [numbers[node.parent] if node.parent else -1 for node in frontier]
        numbers.update(
            {node: number for number, node in enumerate(frontier, len(sequence.ancestor_masks))}
        )
        batch.grow_tree(self._runner.pages, sequence, [node.token for node in frontier], parents)
        return batch

    def _odds(
        self, node: Node, shortlist: TopLogits, request: GenerationRequest
    ) -> dict[int, float]:
        """The likeliest first. They take in the penalty and the noise that the sampler will apply at this place."""
        if not math.isfinite(shortlist.logsumexp):
            return {}
        sampler, history = request.sampler, request.token_ids
        tokens = shortlist.tokens
        scores = sampler.penalised(shortlist, history[-PENALTY_WINDOW:] + node.path())
        scores += sampler.noise(tokens, len(history) + node.depth)
        odds = np.exp((scores - scores.max()) / self._style.temperature)
        best = np.argsort(-odds)[:_CHILDREN]
        pairs = zip(tokens[best].tolist(), (odds[best] / odds.sum()).tolist(), strict=True)
        return {token: share for token, share in pairs if token < self._vocabulary}

    def _add_children(self, node: Node, chances: list[float], appetite: GrowthBudget) -> list[Node]:
        born = []
        for token, odds in node.draft_probs["model"].items():
            if (chance := node.path_prob * odds * appetite.trust) <= self._floor(chances, appetite):
                break
            born.append(node.child(token, chance))
            (heapq.heappush if len(chances) < self._nodes - 1 else heapq.heappushpop)(
                chances, chance
            )
        return born

    def _floor(self, chances: list[float], appetite: GrowthBudget) -> float:
        full = len(chances) == self._nodes - 1 and not appetite.forced
        return max(appetite.least_chance, chances[0] if full else 0.0)

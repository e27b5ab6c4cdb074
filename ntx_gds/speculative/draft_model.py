"""A draft model grows a request's tree level by level, best first.

Each level is one pass of the draft model over a *frontier*: the nodes with the highest `path_prob`
among those that it has not yet run, at whatever depth. Their logits give them children. Growth
stops when another level would yield fewer tokens than its time is worth.

A separate draft model has its own KV cache, with a sequence for each request. Before it drafts, it
catches up on the tokens that were sampled since it last ran. A self-draft runs the target with its
self-draft weights, on the target's own KV cache. Both drop their tree's KV when the tree is grown.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.planner.tree_shape import DRAFT_MODEL_TREE, SELF_DRAFT_TREE, TreeShape
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runner.stats import Stopwatch
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import PENALTY_WINDOW
from ntx_gds.speculative.tree import Node

_MAX_CHILDREN = 16
_NUM_TOP_LOGITS = 32  # Penalties and noise choose a node's children among so many.
_LEVEL_YIELD = 0.8  # The children of a frontier keep about this share of its path_prob.
_COMMITTED_TEXT = -1  # A batch takes this as the parent of a node that follows the committed text.

# This maps the nodes that the draft model has run to their indices in its cached tree.
NodeIndices = dict[Node, int]


class GrowthBudget(NamedTuple):
    """Says when a tree stops growing. By default, that is when no more nodes could enter it."""

    calibration: float = 1.0  # This scales the draft's probabilities to rates of acceptance.
    min_path_prob: float = 0.0  # A node with less is not worth its row in the target's pass.
    tok_s: float = 0.0  # A second of drafting must yield more tokens than this.
    forced: bool = False  # For benchmarks, every level runs, and each goes one deeper.


class Committed(NamedTuple):
    """Lists the rows of one request that a pass of the target has committed."""

    request: GenerationRequest
    rows: list[int]
    next_tokens: list[int]  # This has the token that follows each row.


class _Cutoff:
    """Tracks the path_prob that a new node must beat to be among the tree's best nodes."""

    def __init__(self, max_nodes: int, budget: GrowthBudget) -> None:
        self.value = max(budget.min_path_prob, 0.0)
        self._budget = budget
        self._max_draft_nodes = max_nodes - 1  # The root is one of the nodes.
        self._best: list[float] = []  # This is a min-heap of the highest path_probs.

    def add(self, path_prob: float) -> None:
        if len(self._best) < self._max_draft_nodes:
            heapq.heappush(self._best, path_prob)
        else:
            heapq.heappushpop(self._best, path_prob)
        is_full = len(self._best) == self._max_draft_nodes
        if is_full and not self._budget.forced:
            self.value = max(self._budget.min_path_prob, self._best[0])


class ModelDrafter:
    """Drafts with the model in `runner`. If that is `target`, it is a self-draft."""

    def __init__(
        self,
        runner: ModelRunner,
        target: ModelRunner,
        max_nodes: int,
        tree_shape: TreeShape | None = None,
    ) -> None:
        self._runner = runner
        self._max_nodes = max_nodes
        self._is_self_draft = runner is target
        default_shape = SELF_DRAFT_TREE if self._is_self_draft else DRAFT_MODEL_TREE
        self._tree_shape = tree_shape or default_shape
        # The two vocabularies may differ in their padding. Only the common ids are drafted.
        self._vocab_size = min(runner.model.dims.vocab_size, target.model.dims.vocab_size)
        self._sequences: dict[GenerationRequest, CachedSequence] = {}
        self._level_s = 0.0  # The latest level took so long.

    def admit(self, request: GenerationRequest) -> None:
        """Prefills the prompt in a separate draft model, if it fits. Blocks.

        The draft model has no prefix cache, so its KV cache may be full before the target's is.
        """
        if self._is_self_draft:
            return
        sequence = CachedSequence()
        self._sequences[request] = sequence
        if self._fits_with_tree(sequence, request):
            self._catch_up(sequence, request.token_ids)
            self._runner.backend.compute.sync()

    def after_target_pass(self, committed: Sequence[Committed]) -> None:
        """Lets a subclass use each pass of the target, while its hidden states are still there."""

    def release(self, request: GenerationRequest) -> None:
        """Frees what the drafter holds for a request that has ended or was preempted."""
        sequence = self._sequences.pop(request, None)
        if sequence:
            self._runner.pages.truncate(sequence, 0)

    def grow(
        self, root: Node, request: GenerationRequest, max_depth: int, budget: GrowthBudget
    ) -> None:
        """Adds the draft model's nodes below `root`, unless its KV cache is too full. Blocks."""
        sequence = self._sequences.get(request, request.sequence)
        if not self._fits_with_tree(sequence, request):
            return
        num_levels, max_frontier = self._tree_shape.depth_and_width(self._max_nodes)
        cutoff = _Cutoff(self._max_nodes, budget)
        indices = {root: _COMMITTED_TEXT}
        frontier = [root]
        unexpanded: list[Node] = []
        logits = self._root_logits(sequence, root, request, indices)

        for level in range(num_levels):
            stopwatch = Stopwatch(self._runner.backend)
            if level > 0:
                logits = self._frontier_logits(sequence, frontier, indices)
            top_logits = self._runner.ops.top_logits(logits, _NUM_TOP_LOGITS)
            for node, node_logits in zip(frontier, top_logits, strict=True):
                node.draft_probs["model"] = self._draft_probs(node, node_logits, request)
                children = _add_children(node, cutoff, budget)
                unexpanded.extend(child for child in children if child.depth < max_depth)
            if level > 0:  # The root's pass was queued before the stopwatch started.
                self._level_s = stopwatch.seconds()

            unexpanded.sort(key=lambda node: -node.path_prob)
            best = unexpanded[:max_frontier]
            unexpanded = [] if budget.forced else unexpanded[max_frontier:]
            frontier = [
                node for node in best if node.path_prob * budget.calibration >= cutoff.value
            ]
            frontier_prob = sum(node.path_prob for node in frontier)
            expected_tokens = _LEVEL_YIELD * budget.calibration * frontier_prob
            if expected_tokens <= budget.tok_s * self._level_s:
                break

        # The tree's KV is dropped. Running the accepted tokens again, in one pass, is as quick as
        # moving their KV. A self-draft also drops the root's KV, which the target must compute.
        committed_length = len(request.token_ids)
        if self._is_self_draft:
            committed_length -= 1
        self._runner.pages.truncate(sequence, committed_length)

    def _fits_with_tree(self, sequence: CachedSequence, request: GenerationRequest) -> bool:
        return self._runner.pages.can_fit(sequence, len(request.token_ids) + self._max_nodes)

    def _root_logits(
        self, sequence: CachedSequence, root: Node, request: GenerationRequest, indices: NodeIndices
    ) -> Tensor:
        """Queues the work that gives the root's logits."""
        if self._is_self_draft and self._runner.pages.is_recurrent:
            # A committed token would change the target's state for good, so it runs as a node.
            return self._frontier_logits(sequence, [root], indices)
        rows = self._catch_up(sequence, request.token_ids)
        return self._runner.logits(rows[-1:])

    def _catch_up(self, sequence: CachedSequence, token_ids: Sequence[int]) -> range:
        """Queues a pass over the tokens that the sequence lacks. Returns their rows."""
        new_tokens = token_ids[sequence.length :]
        # The draft model may have no embedding for a padding token of the target.
        known_tokens = [token if token < self._vocab_size else 0 for token in new_tokens]
        batch = Batch()
        rows = batch.append(self._runner.pages, sequence, known_tokens)
        self._runner.forward(batch, self_draft=self._is_self_draft)
        return rows

    def _frontier_logits(
        self, sequence: CachedSequence, frontier: Sequence[Node], indices: NodeIndices
    ) -> Tensor:
        """Queues a pass over the frontier. Returns a row of logits for each node."""
        batch = self._frontier_batch(sequence, frontier, indices)
        self._runner.forward(batch, self_draft=self._is_self_draft)
        return self._runner.logits(range(len(frontier)))

    def _frontier_batch(
        self, sequence: CachedSequence, frontier: Sequence[Node], indices: NodeIndices
    ) -> Batch:
        """Adds the frontier to the sequence's cached tree and to `indices`. Returns its batch."""
        tokens = [node.token for node in frontier]
        parents = [indices[node.parent] if node.parent else _COMMITTED_TEXT for node in frontier]
        for index, node in enumerate(frontier, start=len(sequence.ancestor_masks)):
            indices[node] = index
        batch = Batch()
        batch.grow_tree(self._runner.pages, sequence, tokens, parents)
        return batch

    def _draft_probs(
        self, node: Node, top_logits: TopLogits, request: GenerationRequest
    ) -> dict[int, float]:
        """Returns the probability of each token that may follow the node, the likeliest first.

        They take in the penalties and the noise that the sampler will apply at that position.
        """
        if not math.isfinite(top_logits.logsumexp):
            return {}
        recent_tokens = request.token_ids[-PENALTY_WINDOW:] + node.path()
        position = len(request.token_ids) + node.depth
        scores = request.sampler.apply_penalties(top_logits, recent_tokens)
        if scores.max() == -math.inf:  # The target's file suppresses all of these tokens.
            return {}
        scores += request.sampler.noise(top_logits.token_ids, position)

        weights = np.exp((scores - scores.max()) / self._tree_shape.temperature)
        best = np.argsort(-weights)[:_MAX_CHILDREN]
        tokens = top_logits.token_ids[best].tolist()
        probs = (weights[best] / weights.sum()).tolist()
        return {
            token: prob
            for token, prob in zip(tokens, probs, strict=True)
            if token < self._vocab_size and prob > 0
        }


def _add_children(node: Node, cutoff: _Cutoff, budget: GrowthBudget) -> list[Node]:
    """Gives the node a child for each of the draft model's tokens that beats the cutoff."""
    children = []
    for token, draft_prob in node.draft_probs["model"].items():
        path_prob = node.path_prob * draft_prob * budget.calibration
        if path_prob <= cutoff.value:
            break
        children.append(node.add_child(token, path_prob))
        cutoff.add(path_prob)
    return children

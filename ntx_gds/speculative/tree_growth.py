"""A tree grows level by level, best first, from a draft model's logits. This runs on the host.

At each level, the draft model runs a *frontier*: the nodes with the highest `path_prob` among those
that it has not yet run, at whatever depth. Their logits give them children.
"""

import heapq
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.speculative.tree import Node

_MAX_CHILDREN = 16

# This maps each token that may follow a node to its probability. The likeliest comes first.
DraftProbs = dict[int, float]


class GrowthBudget(NamedTuple):
    """Says when a tree stops growing. By default, that is when no more nodes could enter it."""

    calibration: float = 1.0  # This scales the draft's probabilities to rates of acceptance.
    min_path_prob: float = 0.0  # A node with less is not worth its row in the target's pass.
    tok_s: float = 0.0  # A second of drafting must yield more tokens than this.
    forced: bool = False  # For benchmarks, every level runs, and each goes one deeper.


class GrowingTree:
    """Keeps the frontier of one request's tree, and the nodes that may join a later frontier."""

    def __init__(
        self, request: GenerationRequest, root: Node, max_nodes: int, budget: GrowthBudget
    ) -> None:
        self.request = request
        self.frontier = [root]
        self._budget = budget
        # A pass samples one token beyond the tree.
        self._max_depth = request.remaining_tokens - 1
        self._unexpanded: list[Node] = []
        self._max_draft_nodes = max_nodes - 1  # The root is one of the nodes.
        self._best_path_probs: list[float] = []  # This is a min-heap.
        # A new node must beat this path_prob to be among the tree's best nodes.
        self._cutoff = max(budget.min_path_prob, 0.0)

    def expand(self, frontier_probs: Sequence[DraftProbs], max_frontier: int) -> None:
        """Gives the frontier its children, and chooses the next frontier, which may be empty."""
        for node, probs in zip(self.frontier, frontier_probs, strict=True):
            node.draft_probs["model"] = probs
            self._add_children(node, probs)

        self._unexpanded.sort(key=attrgetter("path_prob"), reverse=True)
        best = self._unexpanded[:max_frontier]
        self._unexpanded = [] if self._budget.forced else self._unexpanded[max_frontier:]
        calibration = self._budget.calibration
        self.frontier = [node for node in best if node.path_prob * calibration >= self._cutoff]

    def _add_children(self, node: Node, probs: DraftProbs) -> None:
        """Gives the node a child for each token that beats the cutoff."""
        scale = node.path_prob * self._budget.calibration
        for token, draft_prob in probs.items():
            path_prob = scale * draft_prob
            if path_prob <= self._cutoff:
                break
            child = node.add_child(token, path_prob)
            if child.depth < self._max_depth:
                self._unexpanded.append(child)
            if not self._budget.forced:
                self._raise_cutoff(path_prob)

    def _raise_cutoff(self, path_prob: float) -> None:
        best = self._best_path_probs
        if len(best) < self._max_draft_nodes:
            heapq.heappush(best, path_prob)
        else:
            heapq.heappushpop(best, path_prob)
        if len(best) == self._max_draft_nodes:
            self._cutoff = max(self._cutoff, best[0])


def draft_probs(
    trees: Sequence[GrowingTree],
    top_logits: Sequence[TopLogits],
    temperature: float,
    vocab_size: int,
) -> list[DraftProbs]:
    """Turns the logits of all the trees' frontiers, in order, into probabilities, as one array.

    They take in the penalties and the noise that each sampler will apply at that position. Tokens
    from `vocab_size` on are left out, and so are rows whose logits are not finite.
    """
    lengths = np.array([len(row.token_ids) for row in top_logits])
    is_filled = np.arange(max(lengths.max(), 1)) < lengths[:, None]
    tokens = np.zeros(is_filled.shape, np.int64)
    scores = np.zeros(is_filled.shape, np.float64)
    tokens[is_filled] = np.concatenate([row.token_ids for row in top_logits])
    scores[is_filled] = np.concatenate([row.logits for row in top_logits])
    is_finite = np.isfinite([row.logsumexp for row in top_logits])
    scores[~(is_filled & is_finite[:, None])] = -np.inf

    first_row = 0
    for tree in trees:
        rows = slice(first_row, first_row + len(tree.frontier))
        scores[rows] = _sampler_scores(tree, tokens[rows], scores[rows])
        first_row = rows.stop

    # A row has no score at all if it is not finite, or if the target suppresses all its tokens.
    row_max = scores.max(axis=1, keepdims=True)
    row_max[row_max == -np.inf] = 0.0
    weights = np.exp((scores - row_max) / temperature)
    probs = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1.0)
    probs[tokens >= vocab_size] = 0.0

    best = np.argsort(-probs, axis=1)[:, :_MAX_CHILDREN]
    best_tokens = np.take_along_axis(tokens, best, axis=1)
    best_probs = np.take_along_axis(probs, best, axis=1)
    counts = (best_probs > 0).sum(axis=1)
    by_row = zip(best_tokens.tolist(), best_probs.tolist(), counts.tolist(), strict=True)
    return [
        dict(zip(row_tokens[:count], row_probs[:count], strict=True))
        for row_tokens, row_probs, count in by_row
    ]


def _sampler_scores(tree: GrowingTree, tokens: Array, logits: Array) -> Array:
    """Applies the request's penalties and noise to its frontier's logits, [node, candidate]."""
    sampler = tree.request.sampler
    token_ids = tree.request.token_ids
    if sampler.depends_on_path:
        node_scores = []
        for node, node_tokens, node_logits in zip(tree.frontier, tokens, logits, strict=True):
            row = TopLogits(node_tokens, node_logits, logsumexp=0.0)
            node_scores.append(sampler.apply_penalties(row, token_ids, node.path()))
        scores = np.array(node_scores)
    else:
        all_rows = TopLogits(tokens.ravel(), logits.ravel(), logsumexp=0.0)
        scores = sampler.apply_penalties(all_rows, token_ids).reshape(tokens.shape)

    positions = [len(token_ids) + node.depth for node in tree.frontier]
    scores += sampler.noise(tokens, positions)
    return scores

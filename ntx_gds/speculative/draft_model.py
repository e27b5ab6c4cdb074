"""A model drafter grows the trees of many requests at once, with one pass for each level.

A pass runs the frontiers of all the trees (see tree_growth.py). Growth stops when another level
would yield fewer tokens than its time is worth.

Every drafter keeps its KV in the target's pages, and drops that of its trees once they are grown.
Running the accepted tokens again, in one pass, is as quick as moving their KV would be.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ntx_gds.backend.ops.core import LOGIT_ROWS
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.planner.tree_shape import SELF_DRAFT_TREE, TreeShape
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runner.stats import Stopwatch
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.speculative.tree import Node
from ntx_gds.speculative.tree_growth import GrowingTree, GrowthBudget, draft_probs

_NUM_TOP_LOGITS = 32  # Penalties and noise choose a node's children among so many.
_LEVEL_YIELD = 0.8  # The children of a frontier keep about this share of its path_prob.
_COMMITTED_TEXT = -1  # A batch takes this as the parent of a node that follows the committed text.


class Committed(NamedTuple):
    """Lists the rows of one request that a pass of the target has committed."""

    request: GenerationRequest
    rows: list[int]
    next_tokens: list[int]  # This has the token that follows each row.


class ModelDrafter(ABC):
    """Drafts for `target` with the model in `runner`, which may be the same."""

    def __init__(self, runner: ModelRunner, target: ModelRunner, tree_shape: TreeShape) -> None:
        self._runner = runner
        self._target = target
        self._tree_shape = tree_shape
        # The two vocabularies may differ in their padding. Only the common ids are drafted.
        self._vocab_size = min(runner.model.dims.vocab_size, target.model.dims.vocab_size)
        # Trees grow in groups. Each needs a row of logits, and a record in a recurrent model.
        self._max_group_size = LOGIT_ROWS
        if runner.pages.is_recurrent:
            self._max_group_size = min(LOGIT_ROWS, runner.pages.num_records)
        # This maps each node that has run to its index in its sequence's cached tree.
        self._node_indices: dict[Node | None, int] = {}
        self._level_s = 0.0  # The latest level took so long.

    def prepare(self, requests: Sequence[GenerationRequest]) -> Sequence[GenerationRequest]:
        """Does what must come before a cycle. Returns the requests whose trees can grow in it."""
        return requests

    def after_target_pass(self, committed: Sequence[Committed], *, may_draft: bool) -> None:  # noqa: B027
        """Lets a subclass use each pass of the target, while its hidden states are still there.

        Without `may_draft`, the next cycle will not ask it for a tree.
        """

    def release(self, request: GenerationRequest) -> None:  # noqa: B027
        """Frees what the drafter holds for a request that has ended or was preempted."""

    def grow(
        self, roots: Mapping[GenerationRequest, Node], max_nodes: int, budget: GrowthBudget
    ) -> None:
        """Adds the model's nodes below each root. Blocks.

        The target's KV cache must have free pages for trees of `max_nodes`, which is at least 2.
        """
        trees = [GrowingTree(request, root, max_nodes, budget) for request, root in roots.items()]
        for first in range(0, len(trees), self._max_group_size):
            group = trees[first : first + self._max_group_size]
            num_levels, max_frontier = self._depth_and_width(max_nodes, len(group))
            records_per_tree = 1 + (num_levels - 1) * max_frontier
            for index, tree in enumerate(group):
                self._sequence_of(tree.request).first_record = index * records_per_tree
            self._run_levels(group, num_levels, max_frontier, budget)
            self._drop_tree_kv(group)

    @abstractmethod
    def _root_logits(self, trees: Sequence[GrowingTree]) -> Tensor:
        """Queues the work that gives a row of logits for each tree's root."""

    @abstractmethod
    def _frontier_logits(self, trees: Sequence[GrowingTree]) -> Tensor:
        """Queues a pass over the trees' frontiers. Returns a row of logits for each node."""

    def _sequence_of(self, request: GenerationRequest) -> CachedSequence:
        """Returns the sequence to which the drafter's passes add the request's rows."""
        return request.sequence

    def _frontier_batch(self, trees: Sequence[GrowingTree]) -> Batch:
        """Adds each frontier to its sequence's cached tree. Returns the batch of them all."""
        batch = Batch()
        indices = self._node_indices
        for tree in trees:
            sequence = self._sequence_of(tree.request)
            tokens = []
            parents = []
            for index, node in enumerate(tree.frontier, start=len(sequence.ancestor_masks)):
                indices[node] = index
                tokens.append(node.token)
                # Unless the root has run as a node, it is part of the committed text.
                parents.append(indices.get(node.parent, _COMMITTED_TEXT))
            num_slots = sequence.length + len(sequence.ancestor_masks) + len(tokens)
            self._target.pages.resize(tree.request.sequence, num_slots)
            batch.add_tree_nodes(sequence, tokens, parents)
        return batch

    def _depth_and_width(self, max_nodes: int, num_trees: int) -> tuple[int, int]:
        """Returns the shape of each tree in a group, which shares the records and the logits."""
        pool = self._runner.pages
        if pool.is_recurrent:
            max_nodes = min(max_nodes, 1 + pool.num_records // num_trees)
        depth, width = self._tree_shape.depth_and_width(max_nodes)
        return depth, min(width, LOGIT_ROWS // num_trees)

    def _run_levels(
        self, trees: Sequence[GrowingTree], num_levels: int, max_frontier: int, budget: GrowthBudget
    ) -> None:
        self._expand(trees, self._root_logits(trees), max_frontier)
        for _ in range(1, num_levels):
            trees = [tree for tree in trees if tree.frontier]
            frontier_prob = sum(node.path_prob for tree in trees for node in tree.frontier)
            expected_tokens = _LEVEL_YIELD * budget.calibration * frontier_prob
            if expected_tokens <= budget.tok_s * self._level_s:
                return
            stopwatch = Stopwatch(self._runner.backend)
            self._expand(trees, self._frontier_logits(trees), max_frontier)
            self._level_s = stopwatch.seconds()

    def _expand(self, trees: Sequence[GrowingTree], logits: Tensor, max_frontier: int) -> None:
        top_logits = self._runner.ops.top_logits(logits, _NUM_TOP_LOGITS)
        probs = draft_probs(trees, top_logits, self._tree_shape.temperature, self._vocab_size)
        first_row = 0
        for tree in trees:
            rows = slice(first_row, first_row + len(tree.frontier))
            tree.expand(probs[rows], max_frontier)
            first_row = rows.stop

    def _drop_tree_kv(self, trees: Sequence[GrowingTree]) -> None:
        self._node_indices.clear()
        for tree in trees:
            request = tree.request
            self._sequence_of(request).ancestor_masks.clear()
            self._target.pages.resize(request.sequence, len(request.token_ids))


class SelfDrafter(ModelDrafter):
    """Runs the target with its self-draft weights.

    The root runs as a node too. So it changes no recurrent state, and the target computes its KV.
    """

    def __init__(self, target: ModelRunner) -> None:
        super().__init__(target, target, SELF_DRAFT_TREE)

    def _root_logits(self, trees: Sequence[GrowingTree]) -> Tensor:
        return self._frontier_logits(trees)

    def _frontier_logits(self, trees: Sequence[GrowingTree]) -> Tensor:
        batch = self._frontier_batch(trees)
        self._runner.forward(batch, self_draft=True)
        return self._runner.logits(range(len(batch.tokens)))

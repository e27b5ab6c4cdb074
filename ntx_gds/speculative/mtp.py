"""The MTP drafter drafts with the model's own multi-token prediction layer.

At each position, that layer takes the target's hidden state and the *next* token, and predicts the
token after that. It runs after every pass of the target, on the rows that were committed. Its last
output gives the logits of the next tree's root. Deeper nodes have no hidden state from the target,
so each takes the layer's own output for its parent.

The layer's KV is one more layer of the target's KV cache. So it is shared through the prefix
cache, and survives a preemption, just as the target's KV does.
"""

from collections.abc import Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import FEW_ROWS
from ntx_gds.backend.tensor import Tensor
from ntx_gds.planner.tree_shape import TreeShape
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.speculative.draft_model import Committed, ModelDrafter
from ntx_gds.speculative.tree import Node
from ntx_gds.speculative.tree_growth import GrowingTree

# The tree is shallow, because the layer was trained to look only one token ahead.
_MTP_TREE_SHAPE = TreeShape(levels=4, temperature=0.6)
_MAX_ROWS_BEFORE_A_DRAFT = 32  # A request that has committed more is taken for a prompt.


class MtpDrafter(ModelDrafter):
    """Grows trees as a draft model does, with the MTP layer in that model's place."""

    def __init__(self, target: ModelRunner) -> None:
        super().__init__(target, target, _MTP_TREE_SHAPE)
        # These hold the layer's outputs, each as float32 [1, hidden_dim] on the host.
        self._root_hidden: dict[GenerationRequest, Array] = {}
        self._node_hidden: dict[Node, Array] = {}  # This is for the trees that are growing.

    def prepare(self, requests: Sequence[GenerationRequest]) -> Sequence[GenerationRequest]:
        return [request for request in requests if request in self._root_hidden]

    def after_target_pass(self, committed: Sequence[Committed], *, may_draft: bool) -> None:
        """Runs the MTP layer on the rows that the target has just committed.

        It blocks if a draft may follow. Otherwise it only queues the rows' KV, for later drafts.
        It does that for a prompt too, whose experts would cost more than its one draft could gain.
        """
        batch = Batch()
        target_rows: list[int] = []
        last_rows: dict[GenerationRequest, int] = {}
        for request, rows, next_tokens in committed:
            target_rows.extend(rows)
            mtp_rows = batch.add_committed_rows(request.sequence, next_tokens)
            last_rows[request] = mtp_rows[-1]
        has_prompt = any(len(rows) > _MAX_ROWS_BEFORE_A_DRAFT for _, rows, _ in committed)
        only_kv = has_prompt or not may_draft
        self._runner.forward_mtp(batch, target_rows, only_kv=only_kv)

        if only_kv:
            for request in last_rows:
                self.release(request)
        elif len(batch.tokens) <= FEW_ROWS:  # One download is quicker than one for each request.
            hidden = self._runner.residual(len(batch.tokens))
            for request, last_row in last_rows.items():
                self._root_hidden[request] = hidden[last_row : last_row + 1]
        else:
            for request, last_row in last_rows.items():
                self._root_hidden[request] = self._runner.residual(1, last_row)

    def release(self, request: GenerationRequest) -> None:
        self._root_hidden.pop(request, None)

    def _root_logits(self, trees: Sequence[GrowingTree]) -> Tensor:
        self._node_hidden = {tree.frontier[0]: self._root_hidden[tree.request] for tree in trees}
        self._runner.set_mtp_output(np.concatenate(list(self._node_hidden.values())))
        return self._runner.logits(range(len(trees)), after_mtp=True)

    def _frontier_logits(self, trees: Sequence[GrowingTree]) -> Tensor:
        nodes = [node for tree in trees for node in tree.frontier]
        parent_hidden = [self._node_hidden[node.parent] for node in nodes if node.parent]
        self._runner.forward_mtp(self._frontier_batch(trees), np.concatenate(parent_hidden))
        hidden = self._runner.residual(len(nodes))
        for row, node in enumerate(nodes):
            self._node_hidden[node] = hidden[row : row + 1]
        return self._runner.logits(range(len(nodes)), after_mtp=True)

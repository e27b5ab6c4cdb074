"""Drafts with the model's own multi-token-prediction layer.

Its cache entry for a place joins the model's hidden state there with the next token, and foretells the token after
that. The entries are one more layer of the model's KV cache, so they follow prefixes and preemptions.
"""

from collections.abc import Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.planner.tree_shape import TreeShape
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.speculative.draft_model import Committed, ModelDrafter
from ntx_gds.speculative.tree import Node

_STYLE = TreeShape(
    4, 0.6
)  # it was trained to look one token ahead, and deeper levels feed it its own states


class MtpDrafter(ModelDrafter):
    def __init__(self, runner: ModelRunner, nodes: int) -> None:
        super().__init__(runner, runner, nodes, _STYLE)
        self._latest: dict[GenerationRequest, Array] = {}  # the layer's result for the root
        self._hidden: dict[Node, Array] = {}  # and for the nodes of the tree that is growing

    def follow(self, reads: Sequence[Committed]) -> None:
        batch = Batch()
        ends = [batch.read_again(read.request.sequence, read.next_tokens)[-1] for read in reads]
        self._runner.forward_mtp(batch, [row for read in reads for row in read.rows])
        self._latest |= {
            read.request: self._runner.residual(1, end)
            for read, end in zip(reads, ends, strict=True)
        }

    def release(self, request: GenerationRequest) -> None:
        self._latest.pop(request, None)

    def _start(
        self,
        sequence: CachedSequence,
        root: Node,
        request: GenerationRequest,
        numbers: dict[Node, int],
    ) -> Tensor:
        self._hidden = {root: self._latest[request]}
        self._runner.set_residual(self._hidden[root])
        return self._runner.logits([0], normed=True)

    def _run(
        self, sequence: CachedSequence, frontier: Sequence[Node], numbers: dict[Node, int]
    ) -> Tensor:
        parents = np.concatenate([self._hidden[node.parent] for node in frontier if node.parent])
        self._runner.forward_mtp(self._batch_of(sequence, frontier, numbers), parents)
        self._hidden.update(
            zip(frontier, self._runner.residual(len(frontier))[:, None], strict=True)
        )
        return self._runner.logits(range(len(frontier)), normed=True)

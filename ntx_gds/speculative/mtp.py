"""Drafts with the model's own multi-token-prediction layer.

Its cache entry for a place joins the model's hidden state there with the next token, and foretells the token after
that. The entries are one more layer of the model's KV cache, so they follow prefixes and preemptions.
"""

from collections.abc import Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.planner.tree_shape import Style
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import Engine
from ntx_gds.sampling.request import Generation
from ntx_gds.speculative.draft_model import ModelDraft, Read
from ntx_gds.speculative.tree import Node

_STYLE = Style(4, 0.6)  # it was trained to look one token ahead, and deeper levels feed it its own states


class PredictionDraft(ModelDraft):
    def __init__(self, engine: Engine, nodes: int) -> None:
        super().__init__(engine, engine, nodes, _STYLE)
        self._latest: dict[Generation, Array] = {}  # the layer's result for the root
        self._hidden: dict[Node, Array] = {}  # and for the nodes of the tree that is growing

    def follow(self, reads: Sequence[Read]) -> None:
        batch = Batch()
        ends = [batch.read_again(read.generation.sequence, read.next_tokens)[-1] for read in reads]
        self._engine.predict(batch, [row for read in reads for row in read.rows])
        self._latest |= {read.generation: self._engine.residual(1, end) for read, end in zip(reads, ends, strict=True)}

    def release(self, generation: Generation) -> None:
        self._latest.pop(generation, None)

    def _start(self, sequence: CachedSequence, root: Node, generation: Generation, numbers: dict[Node, int]) -> Tensor:
        self._hidden = {root: self._latest[generation]}
        self._engine.set_residual(self._hidden[root])
        return self._engine.logits([0], normed=True)

    def _run(self, sequence: CachedSequence, frontier: Sequence[Node], numbers: dict[Node, int]) -> Tensor:
        parents = np.concatenate([self._hidden[node.parent] for node in frontier if node.parent])
        self._engine.predict(self._batch_of(sequence, frontier, numbers), parents)
        self._hidden.update(zip(frontier, self._engine.residual(len(frontier))[:, None], strict=True))
        return self._engine.logits(range(len(frontier)), normed=True)

"""Adds to a pass's MoE blocks the steps that their misses need: predictions, and host fetches.

A block *predicts* the next one's experts by running that block's router on its own input.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.blocks.base import Block, ForwardContext, run_whole_block
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.decoder import Decoder
from ntx_gds.runner.execution_mode import ExecutionMode
from ntx_gds.weights.experts.expert_pass import DeviceFetchPass, HostFetchPass


class MoeSteps:
    """Provides `ForwardContext.run_block`.

    Args:
        guessed_ids: This buffer takes a prediction that must outlast the real routing.
    """

    def __init__(self, model: Decoder, guessed_ids: Tensor) -> None:
        self._guessed_ids = guessed_ids
        moe_blocks = [block for block in model.layer_blocks if block.moe]
        self._next_moe = dict(pairwise(moe_blocks))

    def run_block(
        self, mode: ExecutionMode, block: Block, ctx: ForwardContext, chunks: Sequence[Rows]
    ) -> None:
        """Queues what `block.run` would. If the host fetches, it blocks until a router has run."""
        # The prediction comes first, because it uses the same scratch as the real routing.
        next_block = self._block_to_predict(mode, block)
        experts = ctx.experts
        if block.moe and isinstance(experts, HostFetchPass):
            prefetch = None
            if next_block and next_block.moe:
                predicted_ids = _predict(next_block, mode.guesses_per_row, ctx, chunks[:1])
                prefetch = experts.plan_prefetch(
                    next_block.moe.stack, predicted_ids, is_certain=next_block.moe.routes_by_token
                )
            start_fetch = partial(experts.start_fetch, block.moe.stack, prefetch=prefetch)
            ctx = ctx._replace(after_routing=start_fetch)
        elif next_block and next_block.moe:
            assert isinstance(experts, DeviceFetchPass)
            guess_ctx = ctx._replace(scratch=replace(ctx.scratch, topk_ids=self._guessed_ids))
            guessed_ids = _predict(next_block, mode.guesses_per_row, guess_ctx, chunks)
            experts.guess(next_block.moe.stack, guessed_ids)
        run_whole_block(block, ctx, chunks)

    def _block_to_predict(self, mode: ExecutionMode, block: Block) -> Block | None:
        """Returns the next MoE block if this one should predict its experts."""
        next_block = self._next_moe.get(block)
        is_certain = next_block and next_block.moe and next_block.moe.routes_by_token
        # A trial may find that guesses do not pay, but a certain one wastes no read.
        return (
            next_block if mode.guesses_per_row or (mode.is_prefetch_trial and is_certain) else None
        )


def _predict(block: Block, top_k: int, ctx: ForwardContext, chunks: Sequence[Rows]) -> Tensor:
    """Queues the block's router one MoE layer early. Returns its ids, as [row, guess]."""
    assert isinstance(block, Residual)
    assert block.moe
    with ctx.weights.use(block.unit) as weights:
        io = block.read(weights, ctx, chunks)
        return block.moe.predict(weights, ctx, chunks, io, top_k)

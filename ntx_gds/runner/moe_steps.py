"""Adds to a pass's MoE blocks the steps that their misses need: predictions, and host fetches.

A block *predicts* the next one's experts by running that block's router on its own input.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.blocks.base import Block, ForwardContext, run_whole_block
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.decoder import Decoder
from ntx_gds.runner.execution_mode import ExecutionMode
from ntx_gds.weights.experts.cache import ExpertAccess, ExpertCache


class MoeSteps:
    """Provides `ForwardContext.run_block`.

    Args:
        guessed_ids: This buffer takes a prediction that must outlast the real routing.
    """

    def __init__(self, model: Decoder, experts: ExpertCache, guessed_ids: Tensor) -> None:
        self._experts = experts
        self._guessed_ids = guessed_ids
        moe_blocks = [block for block in model.layer_blocks if isinstance(block, MoE)]
        self._next_moe = dict(pairwise(moe_blocks))

    def run_block(
        self, mode: ExecutionMode, block: Block, ctx: ForwardContext, chunks: Sequence[Rows]
    ) -> None:
        """Queues what `block.run` would. If the host fetches, it blocks until a router has run."""
        if not isinstance(block, MoE):
            run_whole_block(block, ctx, chunks)
            return

        # The prediction comes first, because it uses the same scratch as the real routing.
        next_block = self._next_moe.get(block) if mode.guesses_per_row else None
        if mode.expert_access is ExpertAccess.HOST_FETCH:
            self._run_with_host_fetch(mode, block, next_block, ctx, chunks)
            return
        if next_block:
            guess_ctx = ctx._replace(scratch=replace(ctx.scratch, topk_ids=self._guessed_ids))
            self._experts.guess(next_block.stack, _predict(mode, next_block, guess_ctx, chunks))
        run_whole_block(block, ctx, chunks)

    def _run_with_host_fetch(
        self,
        mode: ExecutionMode,
        block: MoE,
        next_block: MoE | None,
        ctx: ForwardContext,
        chunks: Sequence[Rows],
    ) -> None:
        prefetch = None
        if next_block:
            predicted_ids = _predict(mode, next_block, ctx, chunks[:1])
            prefetch = self._experts.plan_prefetch(next_block.stack, predicted_ids)

        with ctx.weights.use(block.unit) as unit_weights:
            weights = unit_weights | ctx.scales
            config = block.config.router
            block.route(weights, ctx, chunks, config)
            topk_ids = block.routing(ctx, chunks, config.top_k).topk_ids
            self._experts.start_fetch(block.stack, topk_ids, prefetch)
            if block.config.n_ff_shared:  # It computes while the first misses load.
                block.add_shared_expert(weights, ctx, chunks)
            block.add_routed_experts(weights, ctx, chunks)


def _predict(
    mode: ExecutionMode, block: MoE, ctx: ForwardContext, chunks: Sequence[Rows]
) -> Tensor:
    """Queues the block's router one MoE layer early. Returns its ids, as [row, guess]."""
    config = block.config.router._replace(top_k=mode.guesses_per_row)
    with ctx.weights.use(block.unit) as weights:
        block.route(weights, ctx, chunks, config)
    return block.routing(ctx, chunks, config.top_k).topk_ids

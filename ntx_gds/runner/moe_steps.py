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
from ntx_gds.weights.experts.expert_pass import DeviceFetchPass, HostFetchPass
from ntx_gds.weights.experts.host_fetch import Prefetch


class MoeSteps:
    """Provides `ForwardContext.run_block`.

    Args:
        guessed_ids: This buffer takes a prediction that must outlast the real routing.
    """

    def __init__(self, model: Decoder, guessed_ids: Tensor) -> None:
        self._guessed_ids = guessed_ids
        moe_blocks = [block for block in model.layer_blocks if isinstance(block, MoE)]
        self._next_moe = dict(pairwise(moe_blocks))

    def run_block(
        self, guesses_per_row: int, block: Block, ctx: ForwardContext, chunks: Sequence[Rows]
    ) -> None:
        """Queues what `block.run` would. If the host fetches, it blocks until a router has run."""
        if not isinstance(block, MoE):
            run_whole_block(block, ctx, chunks)
            return

        # The prediction comes first, because it uses the same scratch as the real routing.
        next_block = self._next_moe.get(block) if guesses_per_row else None
        experts = ctx.experts
        if isinstance(experts, HostFetchPass):
            prefetch = None
            if next_block:
                predicted_ids = _predict(next_block, guesses_per_row, ctx, chunks[:1])
                prefetch = experts.plan_prefetch(next_block.stack, predicted_ids)
            _run_with_host_fetch(block, experts, prefetch, ctx, chunks)
            return

        if next_block:
            assert isinstance(experts, DeviceFetchPass)
            guess_ctx = ctx._replace(scratch=replace(ctx.scratch, topk_ids=self._guessed_ids))
            guessed_ids = _predict(next_block, guesses_per_row, guess_ctx, chunks)
            experts.guess(next_block.stack, guessed_ids)
        run_whole_block(block, ctx, chunks)


def _predict(block: MoE, top_k: int, ctx: ForwardContext, chunks: Sequence[Rows]) -> Tensor:
    """Queues the block's router one MoE layer early. Returns its ids, as [row, top_k]."""
    with ctx.weights.use(block.unit) as weights:
        block.route(weights, ctx, chunks, block.config.router._replace(top_k=top_k))
    return block.routing(ctx, chunks, top_k).topk_ids


def _run_with_host_fetch(
    block: MoE,
    experts: HostFetchPass,
    prefetch: Prefetch | None,
    ctx: ForwardContext,
    chunks: Sequence[Rows],
) -> None:
    with ctx.weights.use(block.unit) as unit_weights:
        weights = unit_weights | ctx.scales
        config = block.config.router
        block.route(weights, ctx, chunks, config)
        topk_ids = block.routing(ctx, chunks, config.top_k).topk_ids
        experts.start_fetch(block.stack, topk_ids, prefetch)
        if block.config.n_ff_shared:  # It computes while the first misses load.
            block.add_shared_expert(weights, ctx, chunks)
        block.add_routed_experts(weights, ctx, chunks)

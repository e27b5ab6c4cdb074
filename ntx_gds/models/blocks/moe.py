"""Implements the feed-forward network of a mixture of experts (MoE)."""

from collections.abc import Iterator, Sequence

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.core import Linear, Rows
from ntx_gds.backend.ops.moe import (
    MAX_MATVEC_ROWS,
    ExpertLookup,
    ExpertTable,
    ExpertWeights,
    MoeDims,
    MoeOps,
    Router,
    Routing,
)
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.blocks.base import Branch, BranchIO, ForwardContext, Weights, linear
from ntx_gds.models.blocks.moe_config import MoeConfig
from ntx_gds.models.blocks.moe_tensors import (
    LOOKUP_TABLE,
    ROUTER_NORM,
    claim_routed_experts,
    claim_router,
    claim_shared_expert,
)
from ntx_gds.models.blocks.scratch import ScratchDims, f32_view
from ntx_gds.models.tensor_map import TensorMap
from ntx_gds.weights.experts.host_fetch import ReadyExperts


class MoE(Branch):
    """Sums the weighted outputs of each row's top-k experts, and that of any shared expert.

    It routes every row before it runs an expert, so a pass of any length needs each expert once.

    The routed experts' matrices are in `stack`, and come through the expert cache. Their biases
    and scales are too small to read separately, so they are leased with the router.
    """

    unit_name = "ffn"

    def __init__(self, tensors: TensorMap, n_embd: int, config: MoeConfig) -> None:
        top_k = config.router.top_k
        self.config = config
        self._n_embd = n_embd
        self._scaled = tensors.scaled
        self.moe = self
        self.routes_by_token = config.lookup_tokens > 0  # If so, a prediction is certain.
        moe_dims = MoeDims(config.n_expert, top_k, config.n_ff, config.n_ff_shared)
        self.op_dims = (moe_dims, config.activation, config.shared_activation)
        self.scratch_dims = ScratchDims(moe_dim=n_embd, top_k=top_k)

        claimed = claim_router(tensors, n_embd, config)
        claimed |= claim_shared_expert(tensors, n_embd, config)
        matrices, biases_and_scales = claim_routed_experts(tensors, n_embd, config)
        self.claimed = claimed | biases_and_scales
        self.stack = tensors.expert_stack(matrices)
        # These give only the shapes and types. Kernels find the addresses in the expert table.
        self._expert_matrices = [matrix._replace(address=0) for matrix in self.stack.matrices()]

    def run(
        self, weights: Weights, ctx: ForwardContext, chunks: Sequence[Rows], io: BranchIO
    ) -> None:
        routing = self.route(weights, ctx, chunks, io, self.config.router.top_k)
        if ctx.after_routing:
            ctx.after_routing(routing.topk_ids)
        assert ctx.experts
        experts = self.expert_weights(weights, ctx.experts.expert_table(self.stack))
        groups = ctx.experts.use(self.stack, experts, routing)
        if self.config.n_ff_shared:  # It computes while the first misses are served.
            self._add_shared_expert(weights, ctx, chunks, routing, io.out)
        self._add_routed_experts(experts, groups, ctx, chunks, routing, io.out)

    def route(
        self,
        weights: Weights,
        ctx: ForwardContext,
        chunks: Sequence[Rows],
        io: BranchIO,
        top_k: int,
    ) -> Routing:
        """Queues the norm and the router. Their output lasts until any block routes again."""
        shared_expert_gate = None
        if self.config.has_shared_expert_gate:
            shared_expert_gate = linear(weights, "ffn_gate_inp_shexp")
        router = Router(
            norm=weights[ROUTER_NORM] if self.config.has_router_norm else io.norm,
            # The router's `.scale` is no factor on its output, so `linear` would be wrong.
            logits=Linear(weights["ffn_gate_inp.weight"], weights.get("ffn_gate_inp.bias")),
            e_score_correction_bias=weights.get("exp_probs_b.bias"),
            shared_expert_gate=shared_expert_gate,
            config=self.config.router._replace(top_k=top_k),
            experts_norm=io.norm if self.config.has_router_norm else None,
        )
        ops = ctx.ops_as(MoeOps)
        routing = self._routing(ctx, chunks, top_k)
        for rows in chunks:
            if self.config.lookup_tokens:
                router = router._replace(lookup=ExpertLookup(weights[LOOKUP_TABLE], rows.tokens))
            ops.route(rows.of(io.x), router, routing.rows(rows.first, rows.size))
        return routing

    def predict(
        self,
        weights: Weights,
        ctx: ForwardContext,
        chunks: Sequence[Rows],
        io: BranchIO,
        num_guesses: int,
    ) -> Tensor:
        """Queues the router on an earlier layer's stream. Returns the ids worth loading."""
        if self.routes_by_token:  # No guess is wasted.
            num_guesses = self.config.router.top_k
        return self.route(weights, ctx, chunks, io, num_guesses).topk_ids

    def _add_shared_expert(
        self,
        weights: Weights,
        ctx: ForwardContext,
        chunks: Sequence[Rows],
        routing: Routing,
        out: Tensor,
    ) -> None:
        """Queues the expert that every row takes."""
        ops = ctx.ops_as(MoeOps)
        gate = linear(weights, "ffn_gate_shexp")
        up = linear(weights, "ffn_up_shexp")
        down = linear(weights, "ffn_down_shexp")
        activation = self.config.shared_activation
        for rows in chunks:
            shared_gates = None
            if self.config.has_shared_expert_gate:
                shared_gates = rows.of(routing.shared_gates)
            normed = rows.of(routing.normed)
            ops.add_shared(normed, gate, up, down, shared_gates, rows.of(out), activation)

    def _add_routed_experts(
        self,
        experts: ExpertWeights,
        groups: Iterator[ReadyExperts],
        ctx: ForwardContext,
        chunks: Sequence[Rows],
        routing: Routing,
        out: Tensor,
    ) -> None:
        """Queues each row's top-k experts, which are leased in groups.

        The order of the sum depends on the number of rows alone, so the grouping cannot change a
        logit. A few rows keep each expert's output, and sum them in order of rank at the end.
        More rows add the experts in order of id.
        """
        ops = ctx.ops_as(MoeOps)
        top_k = self.config.router.top_k
        num_rows = routing.topk_ids.shape[0]
        if num_rows <= MAX_MATVEC_ROWS:
            outputs = f32_view(ctx.scratch.expert_outputs, num_rows * top_k, self._n_embd)
            for group in groups:
                ops.run_experts(routing, experts, group.expert_ids, outputs)
            ops.combine(routing, outputs, out.rows(0, num_rows))
            return
        for group in groups:
            for rows in chunks:
                chunk_routing = routing.rows(rows.first, rows.size)
                x = rows.of(out)
                ops.add_experts(chunk_routing, experts, group.expert_ids, group.num_selections, x)

    def _routing(self, ctx: ForwardContext, chunks: Sequence[Rows], top_k: int) -> Routing:
        """Returns the scratch that takes the router's output for these chunks."""
        num_rows = sum(rows.size for rows in chunks)
        scratch = ctx.scratch
        return Routing(
            normed=f32_view(scratch.moe_input, num_rows, self._n_embd),
            topk_ids=scratch.topk_ids.view(0, (num_rows, top_k), Type.I32),
            topk_weights=f32_view(scratch.topk_weights, num_rows, top_k),
            shared_gates=scratch.shared_expert_gates.rows(0, num_rows),
        )

    def expert_weights(self, weights: Weights, table: ExpertTable) -> ExpertWeights:
        """Describes the routed experts, whose addresses are in the table."""
        gate, up, down = self._expert_matrices
        return ExpertWeights(
            gate=self._expert_linear(weights, "ffn_gate", gate),
            up=self._expert_linear(weights, "ffn_up", up),
            down=self._expert_linear(weights, "ffn_down", down),
            table=table,
            activation=self.config.activation,
        )

    def _expert_linear(self, weights: Weights, name: str, matrix: Tensor) -> Linear:
        """Takes the architecture's one scale for all experts, or else the file's for each."""
        scale_name = f"{name}.scale" if name in self._scaled else f"{name}_exps.scale"
        return Linear(matrix, weights.get(f"{name}_exps.bias"), weights.get(scale_name))

"""The scratch buffers that all CUDA ops share. An op may use any of them until it returns."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Arena
from ntx_gds.backend.tensor import Tensor


@dataclass(frozen=True)
class WorkspaceSizes:
    """How many elements an op needs in each buffer of the `Workspace`."""

    arrivals: int = 0
    f16_inputs: int = 0
    expert_hidden: int = 0
    expert_hidden_scales: int = 0
    mla_q_lora: int = 0
    mla_softmax_stats: int = 0
    beta_alpha_accumulators: int = 0
    stream_gates: int = 0
    topk_lists: int = 0
    sorted_rows: int = 0
    sorted_positions: int = 0
    accumulators: int = 0
    f16_tile: int = 0
    tile_experts: int = 0
    token_scales: int = 0

    @staticmethod
    def largest(needs: "Iterable[WorkspaceSizes]") -> "WorkspaceSizes":
        """Returns, for each buffer, the most that any of these needs."""
        by_buffer = zip(*map(astuple, needs), strict=True)
        return WorkspaceSizes(*map(max, by_buffer))

    def without_those_of(self, other: "WorkspaceSizes") -> "WorkspaceSizes":
        """Leaves out each buffer that has the same size in the other."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        return WorkspaceSizes(*(0 if size == other_size else size for size, other_size in pairs))

    def declare(self, arena: Arena) -> "Workspace":
        """Takes buffers of these sizes from an arena."""
        return Workspace(
            arrivals=arena.take((self.arrivals,), Type.I32),
            f16_inputs=arena.take((self.f16_inputs,), Type.F16),
            expert_hidden=arena.take((self.expert_hidden,), Type.F16),
            expert_hidden_scales=arena.take((self.expert_hidden_scales,), Type.F32),
            mla_q_lora=arena.take((self.mla_q_lora,), Type.F32),
            mla_softmax_stats=arena.take((self.mla_softmax_stats,), Type.F32),
            beta_alpha_accumulators=arena.take((self.beta_alpha_accumulators,), Type.F32),
            stream_gates=arena.take((self.stream_gates,), Type.F32),
            topk_lists=arena.take((self.topk_lists,), Type.I8),
            sorted_rows=arena.take((self.sorted_rows,), Type.I32),
            sorted_positions=arena.take((self.sorted_positions,), Type.I32),
            accumulators=arena.take((self.accumulators,), Type.F32),
            f16_tile=arena.take((self.f16_tile,), Type.F16),
            tile_experts=arena.take((self.tile_experts,), Type.I32),
            token_scales=arena.take((self.token_scales,), Type.F32),
        )


@dataclass(frozen=True)
class Workspace:
    """Flat buffers in one allocation. Those that the model does not need are empty."""

    # GEMM. MLA and DeltaNet borrow the input and the tile once their projections are made.
    f16_inputs: Tensor  # [token, column]
    token_scales: Tensor  # [token]: the factor on that input, which keeps it within range
    accumulators: Tensor  # [split, token, output]. Attention keeps its partial results here too.
    f16_tile: Tensor  # matrix rows, dequantised for cuBLAS

    arrivals: Tensor  # It counts attention's finished splits, and is zero between launches.
    topk_lists: Tensor  # [row]: struct TopkList

    # MoE. A position is an index among the (row, expert) pairs, sorted by expert into tiles.
    sorted_positions: Tensor  # [row, top_k]
    sorted_rows: Tensor  # [position]
    tile_experts: Tensor  # [tile]
    expert_hidden: Tensor  # [position, n_ff]: the input of the down matrix
    expert_hidden_scales: Tensor  # [position]

    mla_q_lora: Tensor  # [row, q_lora_rank]
    mla_softmax_stats: Tensor  # [split, row, head, 2]: row_max and row_sum

    beta_alpha_accumulators: Tensor  # for DeltaNet's narrow matrices
    stream_gates: Tensor  # gated streams' 1 / RMS, [row, stream], and then [row, gate_rank]

    def updated(self, other: "Workspace") -> "Workspace":
        """Returns this workspace with those of the other's buffers that are not empty."""
        buffers = {name: buffer for name, buffer in vars(other).items() if buffer.nbytes}
        return replace(self, **buffers)

"""Implements Gated DeltaNet as kernel launches.

A long run of one sequence's rows takes the chunked form. Short runs and trees take the recurrent.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Arena
from ntx_gds.backend.cuda.launch.base import WARP_SIZE, Limits
from ntx_gds.backend.cuda.launch.core import Epilogue
from ntx_gds.backend.cuda.launch.delta_net import (
    CHUNK_ROWS,
    COEFFICIENTS_BYTES,
    GATES_BYTES,
    SLICE_COLUMNS,
    delta_carry_kernel,
    delta_commit_kernel,
    delta_epilogue_kernel,
    delta_inputs_kernel,
    delta_recur_kernel,
    delta_solve_kernel,
    fused_delta_recur_kernel,
    normed_qk_bytes,
)
from ntx_gds.backend.cuda.ops.core import THREAD_VALUES, CudaOps, check_size
from ntx_gds.backend.cuda.ops.gemm import Gemm, formats_of, gemm_needs
from ntx_gds.backend.cuda.ops.workspace import WorkspaceSizes
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.backend.ops.delta_net import DeltaNetDims, DeltaNetOps, DeltaNetWeights, RecurrentState
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.sizes import ceil_div

MIN_CHUNKED_ROWS = 48  # A run of this many rows takes the chunked form. It must be at least 2.


class _Scratch(NamedTuple):
    """What the kernels of one pass hand to each other; see kernels/delta_net/delta_pass.cuh."""

    normed_qk: Tensor  # [row, key head]
    gates: Tensor  # [row, value head]
    coefficients: Tensor  # [row, value head]


class CudaDeltaNetOps(CudaOps, DeltaNetOps):
    """Adds Gated DeltaNet. All kernels of a pass take the same arguments."""

    @staticmethod
    def needs(limits: Limits, dims: Dims, max_rows: int) -> Iterator[WorkspaceSizes]:
        delta = dims.extra(DeltaNetDims)
        if not delta:
            return
        _check_supported(delta)
        v_dim = delta.value_heads * delta.value_dim
        yield gemm_needs(max_rows, dims.n_embd, delta.channels + v_dim)
        yield gemm_needs(max_rows, v_dim, dims.n_embd)

        beta_alpha = gemm_needs(max_rows, dims.n_embd, 2 * delta.value_heads)
        arena = Arena()
        _declare_scratch(arena, delta, max_rows)
        yield WorkspaceSizes(
            beta_alpha_accumulators=beta_alpha.accumulators,
            f16_tile=arena.nbytes // 2,  # The tile is free once the projections are made.
        )

    def delta_net(
        self,
        x: Tensor,
        norm: Tensor | None,
        weights: DeltaNetWeights,
        rows: Rows,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        assert rows.states
        if weights.conv1d.type != Type.F32:
            raise NtxError(
                f"The model's ssm_conv1d is {weights.conv1d.type.name}; "
                "the CUDA kernels need F32. Use --backend cpu."
            )
        dims = state.dims
        num_sequences = rows.states.shape[0]
        scratch = _declare_scratch(Arena(self._workspace.f16_tile.address), dims, rows.size)
        args: dict[str, object] = {
            "tiles": rows.tiles,
            "sequence_slots": rows.states,
            "positions": rows.positions,
            "visible": rows.visible,
            "tree_mask": rows.tree_mask,
            "states": state.states,
            "records": state.records,
            "x": x,
            "norm_weight": norm,
            "conv_weight": weights.conv1d,
            "dt_bias": weights.dt_bias,
            "ssm_a": weights.a,
            "head_norm_weight": weights.norm,
            "out": out,
            "normed_qk": scratch.normed_qk,
            "gates": scratch.gates,
            "coefficients": scratch.coefficients,
            "rows": rows.size,
            "num_tiles": rows.tiles.shape[0],
            "num_sequences": num_sequences,
            "mask_words": rows.tree_mask.shape[1],
            "min_chunked_rows": MIN_CHUNKED_ROWS,
            "eps": self._dims.eps,
        }

        qkv_gate = [weights.qkv, weights.gate]
        beta_alpha = [weights.beta, weights.alpha]
        accumulators = self._workspace.accumulators
        recur = fused_delta_recur_kernel(self._limits, dims, formats_of(beta_alpha), x.shape[1])
        took_matvec = self._try_matvec(x, norm, qkv_gate, accumulators, Epilogue.STORE)
        if took_matvec:
            args["qkv_gate"] = self._matvec_results(qkv_gate)
        if took_matvec and recur:
            # The fused kernel reads only the matrices from this, and projects them itself.
            args["beta_alpha"] = self._matvec_results(beta_alpha)
        else:
            self._gemm.load(x, norm)
            if not took_matvec:
                args["qkv_gate"] = self._gemm.multiply(qkv_gate, rows.size)
            args["beta_alpha"] = self._beta_alpha_gemm.multiply(beta_alpha, rows.size)
            self._delta_inputs(dims, rows.size, args)
            if _may_have_long_run(rows):
                self._delta_chunks(dims, rows.size, args)
            recur = delta_recur_kernel(dims)
        self._launcher.launch(recur, (out.shape[1] // SLICE_COLUMNS, num_sequences, 1), **args)
        self._delta_epilogue(dims, rows.size, num_sequences, args)

    def commit_delta(self, state: RecurrentState, slot: int, path: Tensor) -> None:
        dims = state.dims
        self._launcher.launch(
            delta_commit_kernel(dims),
            (dims.value_heads * dims.value_dim // SLICE_COLUMNS, 1, 1),
            state=state.states.rows(slot, 1),
            records=state.records,
            path=path,
            path_length=path.shape[0],
        )

    @cached_property
    def _beta_alpha_gemm(self) -> Gemm:
        """Returns a GEMM that reads the main one's input, and leaves its results alone."""
        accumulators = self._workspace.beta_alpha_accumulators
        return Gemm(self._launcher, self._workspace, self._dims.eps, accumulators=accumulators)

    def _delta_inputs(self, dims: DeltaNetDims, num_rows: int, args: Mapping[str, object]) -> None:
        """Queues the convolution, the norms of q and k, and the gates. A warp takes a row."""
        kernel = delta_inputs_kernel(dims)
        row_blocks = ceil_div(WARP_SIZE * num_rows, kernel.threads)
        parts = 2 * dims.key_heads + dims.value_heads + 1  # the heads of q, k and v, and the gates
        max_part_blocks = ceil_div(24 * self._limits.multiprocessors, row_blocks)
        self._launcher.launch(kernel, (row_blocks, min(parts, max_part_blocks), 1), **args)

    def _delta_chunks(self, dims: DeltaNetDims, num_rows: int, args: Mapping[str, object]) -> None:
        """Queues the chunked form, which solves each chunk and then carries the state through."""
        num_chunks = ceil_div(num_rows, CHUNK_ROWS)
        self._launcher.launch(delta_solve_kernel(dims), (num_chunks, dims.key_heads, 1), **args)
        carry = delta_carry_kernel(self._limits, dims)
        carry_blocks = 2 * dims.value_heads * dims.value_dim // carry.threads
        self._launcher.launch(carry, (carry_blocks, 1, 1), **args)

    def _delta_epilogue(
        self, dims: DeltaNetDims, num_rows: int, num_sequences: int, args: Mapping[str, object]
    ) -> None:
        """Queues the gated norm of each head, and the update of the convolution's state."""
        kernel = delta_epilogue_kernel(dims)
        norm_blocks = num_rows * ceil_div(WARP_SIZE * dims.value_heads, kernel.threads)
        conv_blocks = num_sequences * ceil_div(dims.channels, THREAD_VALUES * kernel.threads)
        self._launcher.launch(kernel, (norm_blocks + conv_blocks, 1, 1), **args)


def _check_supported(dims: DeltaNetDims) -> None:
    check_size("DeltaNet key size", dims.key_dim, multiple_of=32, at_most=128)
    check_size("DeltaNet value size", dims.value_dim, multiple_of=32, at_most=128)
    if not 2 <= dims.conv_kernel <= 8:
        raise NtxError(
            f"The model's DeltaNet convolution has a length of {dims.conv_kernel}; "
            "the CUDA kernels need 2 to 8. Use --backend cpu."
        )


def _declare_scratch(arena: Arena, dims: DeltaNetDims, num_rows: int) -> _Scratch:
    return _Scratch(
        normed_qk=arena.take((num_rows, dims.key_heads, normed_qk_bytes(dims)), Type.I8),
        gates=arena.take((num_rows, dims.value_heads, GATES_BYTES), Type.I8),
        coefficients=arena.take((num_rows, dims.value_heads, COEFFICIENTS_BYTES), Type.I8),
    )


def _may_have_long_run(rows: Rows) -> bool:
    """Tells whether any sequence can have MIN_CHUNKED_ROWS rows in the chunk.

    Only the device has the lengths. But a long run fills its tiles, and every other tile has a row.
    """
    run_tiles = ceil_div(MIN_CHUNKED_ROWS, rows.tile_rows)
    other_tiles = max(0, rows.tiles.shape[0] - run_tiles)
    return rows.size >= MIN_CHUNKED_ROWS + other_tiles

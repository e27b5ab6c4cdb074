"""Implements Gated DeltaNet and KDA as kernel launches.

A long run of one sequence's rows takes the chunked form. Short runs and trees take the recurrent.
So does all of KDA, whose decays would overflow or vanish in a chunk's FP16 operands.
"""

from collections.abc import Iterator, Mapping, Sequence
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
    KDA_GATE_ROWS,
    SLICE_COLUMNS,
    delta_carry_kernel,
    delta_commit_kernel,
    delta_epilogue_kernel,
    delta_inputs_kernel,
    delta_recur_kernel,
    delta_solve_kernel,
    fused_delta_recur_kernel,
    fused_kda_recur_kernel,
    kda_gates_kernel,
    normed_qk_bytes,
)
from ntx_gds.backend.cuda.ops.core import THREAD_VALUES, CudaOps, check_size
from ntx_gds.backend.cuda.ops.gemm import Gemm, final_results, formats_of, gemm_needs, pack_matrices
from ntx_gds.backend.cuda.ops.workspace import WorkspaceSizes
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.backend.ops.delta_net import (
    DeltaNetDims,
    DeltaNetOps,
    DeltaNetWeights,
    KdaWeights,
    RecurrentState,
)
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.sizes import ceil_div

MIN_CHUNKED_ROWS = 48  # A run of this many rows takes the chunked form. It must be at least 2.


class _Scratch(NamedTuple):
    """What the kernels of one pass hand to each other; see kernels/delta_net/delta_pass.cuh."""

    normed_qk: Tensor  # [row, key head]
    gates: Tensor  # [row, value head]
    coefficients: Tensor  # [row, value head], but for KDA
    log_decays: Tensor  # [row, value head, key_dim], only for KDA
    gate_logits: Tensor  # [row, value head, value_dim], only for KDA


class CudaDeltaNetOps(CudaOps, DeltaNetOps):
    """Adds Gated DeltaNet and KDA. All kernels of a pass take the same arguments."""

    @staticmethod
    def needs(limits: Limits, dims: Dims, max_rows: int) -> Iterator[WorkspaceSizes]:
        for delta in dims.all_extras(DeltaNetDims):
            _check_supported(delta)
            v_dim = delta.value_heads * delta.value_dim
            if delta.channel_decay:
                wide_outputs = delta.channels
                narrow_outputs = 2 * delta.key_dim + delta.value_heads
            else:
                wide_outputs = delta.channels + v_dim
                narrow_outputs = 2 * delta.value_heads
            yield gemm_needs(max_rows, dims.n_embd, wide_outputs)
            yield gemm_needs(max_rows, v_dim, dims.n_embd)

            arena = Arena()
            _declare_scratch(arena, delta, max_rows)
            narrow = gemm_needs(max_rows, dims.n_embd, narrow_outputs)
            yield WorkspaceSizes(
                beta_alpha_accumulators=narrow.accumulators,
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
        dims = state.dims
        args = self._common_args(x, norm, weights, [weights.conv1d], rows, state, out)
        wide = [layer for layer in (weights.qkv, weights.gate) if layer]
        narrow = [layer for layer in (weights.beta, weights.alpha) if layer]

        recur = fused_delta_recur_kernel(self._limits, dims, formats_of(narrow), x.shape[1])
        took_matvec = self._try_matvec(x, norm, wide, self._workspace.accumulators, Epilogue.STORE)
        if took_matvec:
            args["wide"] = self._matvec_results(wide)
        if took_matvec and recur:
            # The fused kernel reads only the matrices from this, and projects them itself.
            args["narrow"] = self._matvec_results(narrow)
        else:
            self._gemm.load(x, norm)
            if not took_matvec:
                args["wide"] = self._gemm.multiply(wide, rows.size)
            args["narrow"] = self._narrow_gemm.multiply(narrow, rows.size)
            self._delta_inputs(dims, rows.size, args)
            if _may_have_long_run(rows):
                self._delta_chunks(dims, rows.size, args)
            recur = delta_recur_kernel(dims)
        self._recur_and_finish(dims, recur, rows, args)

    def kda(
        self,
        x: Tensor,
        norm: Tensor | None,
        weights: KdaWeights,
        rows: Rows,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        dims = state.dims
        args = self._common_args(x, norm, weights, weights.conv1d, rows, state, out)
        low_rank_up = [weights.f_b, weights.g_b]
        args["low_rank_up"] = pack_matrices(*low_rank_up)
        args["min_chunked_rows"] = rows.size + 1  # So no run takes the chunked form.

        narrow = [weights.f_a, weights.g_a, weights.beta]
        narrow_out = self._workspace.beta_alpha_accumulators
        took_matvec = self._try_matvec(x, norm, narrow, narrow_out, Epilogue.STORE)
        if took_matvec:
            args["narrow"] = final_results(narrow, narrow_out, num_tokens=1, stride=0)
        args["wide"] = self._project(x, norm, weights.qkv)
        if not took_matvec:
            if rows.size == 1:  # The wide matrices may have taken matvec, which loads nothing.
                self._gemm.load(x, norm)
            args["narrow"] = self._narrow_gemm.multiply(narrow, rows.size)

        grid = (dims.value_heads, ceil_div(rows.size, KDA_GATE_ROWS), len(low_rank_up))
        self._launcher.launch(kda_gates_kernel(dims, formats_of(low_rank_up)), grid, **args)
        if rows.size == 1:
            recur = fused_kda_recur_kernel(dims)
        else:
            self._delta_inputs(dims, rows.size, args)
            recur = delta_recur_kernel(dims)
        self._recur_and_finish(dims, recur, rows, args)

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
    def _narrow_gemm(self) -> Gemm:
        """Returns a GEMM that reads the main one's input, and leaves its results alone."""
        accumulators = self._workspace.beta_alpha_accumulators
        return Gemm(self._launcher, self._workspace, self._dims.eps, accumulators=accumulators)

    def _common_args(
        self,
        x: Tensor,
        norm: Tensor | None,
        weights: DeltaNetWeights | KdaWeights,
        conv_weights: Sequence[Tensor],
        rows: Rows,
        state: RecurrentState,
        out: Tensor,
    ) -> dict[str, object]:
        """Returns the kernels' arguments, without the results of the projections."""
        assert rows.states
        for conv_weight in conv_weights:
            if conv_weight.type != Type.F32:
                raise NtxError(
                    f"The model's ssm_conv1d is {conv_weight.type.name}; "
                    "the CUDA kernels need F32. Use --backend cpu."
                )
        dims = state.dims
        scratch = _declare_scratch(Arena(self._workspace.f16_tile.address), dims, rows.size)
        return {
            "low_rank_up": (),
            "tiles": rows.tiles,
            "sequence_slots": rows.states,
            "positions": rows.positions,
            "visible": rows.visible,
            "tree_mask": rows.tree_mask,
            "states": state.states,
            "records": state.records,
            "x": x,
            "norm_weight": norm,
            "conv_weights": conv_weights,
            "dt_bias": weights.dt_bias,
            "ssm_a": weights.a,
            "head_norm_weight": weights.norm,
            "out": out,
            **scratch._asdict(),
            "rows": rows.size,
            "num_tiles": rows.tiles.shape[0],
            "num_sequences": rows.states.shape[0],
            "mask_words": rows.tree_mask.shape[1],
            "min_chunked_rows": MIN_CHUNKED_ROWS,
            "eps": self._dims.eps,
            "qk_eps": dims.qk_eps or self._dims.eps,
            "min_log_decay": dims.min_log_decay,
        }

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

    def _recur_and_finish(
        self, dims: DeltaNetDims, recur: Kernel, rows: Rows, args: Mapping[str, object]
    ) -> None:
        """Queues the recurrent form, then the gated norms and the convolution's new state."""
        assert rows.states
        num_sequences = rows.states.shape[0]
        slices = dims.value_heads * dims.value_dim // SLICE_COLUMNS
        self._launcher.launch(recur, (slices, num_sequences, 1), **args)

        kernel = delta_epilogue_kernel(dims)
        norm_blocks = rows.size * ceil_div(WARP_SIZE * dims.value_heads, kernel.threads)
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
    kda_rows = num_rows if dims.channel_decay else 0
    chunked_rows = 0 if dims.channel_decay else num_rows
    return _Scratch(
        normed_qk=arena.take((num_rows, dims.key_heads, normed_qk_bytes(dims)), Type.I8),
        gates=arena.take((num_rows, dims.value_heads, GATES_BYTES), Type.I8),
        coefficients=arena.take((chunked_rows, dims.value_heads, COEFFICIENTS_BYTES), Type.I8),
        log_decays=arena.take((kda_rows, dims.value_heads, dims.key_dim), Type.F32),
        gate_logits=arena.take((kda_rows, dims.value_heads, dims.value_dim), Type.F32),
    )


def _may_have_long_run(rows: Rows) -> bool:
    """Tells whether any sequence can have MIN_CHUNKED_ROWS rows in the chunk.

    Only the device has the lengths. But a long run fills its tiles, and every other tile has a row.
    """
    run_tiles = ceil_div(MIN_CHUNKED_ROWS, rows.tile_rows)
    other_tiles = max(0, rows.tiles.shape[0] - run_tiles)
    return rows.size >= MIN_CHUNKED_ROWS + other_tiles

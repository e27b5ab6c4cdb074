"""Gated DeltaNet as kernel launches. Long runs take the chunked form; short runs and trees take the recurrent one."""

import struct
from collections.abc import Iterator, Mapping
from itertools import accumulate

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.base import Backend
from ntx_gds.backend.cuda.launch import delta_net as delta_shapes
from ntx_gds.backend.cuda.launch.core import STORE, Limits
from ntx_gds.backend.cuda.launch.delta_net import CHUNK, LINK_BYTES, SLICE
from ntx_gds.backend.cuda.ops.core import CudaOps, Space, check_sizes, product_space
from ntx_gds.backend.cuda.ops.gemm import Gemm, Launcher, address, formats_of
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.backend.ops.delta_net import DeltaNetDims, DeltaNetOps, DeltaNetWeights, RecurrentState
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.sizes import ceil_div, round_up

MIN_CHUNKED_ROWS = 48  # of one sequence's run; at least 2


def _check_supported(dims: DeltaNetDims) -> None:
    check_sizes(
        ("DeltaNet key size", dims.key_size, 32, 128),
        ("DeltaNet value size", dims.value_size, 32, 128),
    )
    if not 2 <= dims.conv_kernel <= 8:
        raise NtxError(
            f"The model's DeltaNet convolution has a length of {dims.conv_kernel}; the CUDA kernels need 2 to 8. "
            "Use --backend cpu."
        )


def _scratch_offsets(dims: DeltaNetDims, rows: int) -> list[int]:
    """Of the directions, rates and links of kernels/delta_net/delta_pass.cuh, and then their end."""
    row_bytes = (
        dims.key_heads * delta_shapes.direction_bytes(dims),
        8 * dims.heads,
        LINK_BYTES * dims.heads,
    )
    return list(accumulate((round_up(rows * each, 256) for each in row_bytes), initial=0))


def _may_have_long_run(rows: Rows) -> bool:
    """Only the device has the lengths. But a long run fills its tiles, and every other tile has a row."""
    other_tiles = max(0, rows.tiles.shape[0] - ceil_div(MIN_CHUNKED_ROWS, rows.tile_rows))
    return rows.size >= MIN_CHUNKED_ROWS + other_tiles


class CudaDeltaNetOps(CudaOps, DeltaNetOps):
    @staticmethod
    def needs(limits: Limits, dims: Dims, rows: int) -> Iterator[Space]:
        if delta := dims.extra(DeltaNetDims):
            _check_supported(delta)
            values = delta.heads * delta.value_size
            yield product_space(rows, dims.n_embd, delta.channels + values)
            yield product_space(rows, values, dims.n_embd)
            yield {
                "narrow_sums": product_space(rows, dims.n_embd, 2 * delta.heads)["sums"],
                "tile": (
                    _scratch_offsets(delta, rows)[-1] // 2,
                    Type.F16,
                ),  # free once the projections are made
            }

    def __init__(
        self, backend: Backend, launcher: Launcher, dims: Dims, space: Mapping[str, Tensor]
    ) -> None:
        super().__init__(backend, launcher, dims, space)
        if "narrow_sums" in space:  # it multiplies what `_many` has loaded
            self._narrow = Gemm(launcher, space, "narrow_sums", dims.eps)

    def delta_net(
        self,
        x: Tensor,
        norm: Tensor,
        w: DeltaNetWeights,
        rows: Rows,
        memory: RecurrentState,
        out: Tensor,
    ) -> None:
        assert rows.states
        if (kind := w.conv1d.type) != Type.F32:
            raise NtxError(
                f"The model's ssm_conv1d is {kind.name}; the CUDA kernels need F32. Use --backend cpu."
            )
        dims, sequences, wide, narrow = (
            memory.dims,
            rows.states.shape[0],
            [w.qkv, w.gate],
            [w.beta, w.alpha],
        )
        tensors = (
            *(
                rows.tiles,
                rows.states,
                rows.positions,
                rows.visible,
                rows.tree_mask,
                memory.states,
                memory.records,
            ),
            *(x, norm, w.conv1d, w.dt_bias, w.a, w.norm, out),
        )
        scratch = (
            self._space["tile"].address + offset
            for offset in _scratch_offsets(dims, rows.size)[:-1]
        )
        counts = (
            rows.size,
            rows.tiles.shape[0],
            sequences,
            rows.tree_mask.shape[1],
            MIN_CHUNKED_ROWS,
        )
        rest = struct.pack("17Q5if", *map(address, tensors), *scratch, *counts, self._dims.eps)

        recur = delta_shapes.recur_alone(self._limits, dims, formats_of(narrow), x.shape[1])
        if recur and self._matvec(x, norm, wide, self._sums, STORE):
            args = self._many.finished(wide) + self._many.finished(narrow) + rest
        else:
            self._many.load(x, norm)
            args = (
                self._many.multiply(wide, rows.size)
                + self._narrow.multiply(narrow, rows.size)
                + rest
            )
            self._delta_inputs(dims, rows.size, args)
            if _may_have_long_run(rows):
                self._delta_chunks(dims, rows.size, args)
            recur = delta_shapes.recur(dims)
        self._launch(recur, (out.shape[1] // SLICE, sequences, 1), args)
        finish = delta_shapes.finish(dims)
        blocks = rows.size * ceil_div(32 * dims.heads, finish.threads)
        self._launch(
            finish, (blocks + sequences * ceil_div(dims.channels, 4 * finish.threads), 1, 1), args
        )

    def commit_delta(self, memory: RecurrentState, slot: int, path: Tensor) -> None:
        dims, tensors = memory.dims, (memory.states.rows(slot, 1), memory.records, path)
        args = struct.pack("3Qi4x", *map(address, tensors), path.shape[0])
        self._launch(delta_shapes.commit(dims), (dims.heads * dims.value_size // SLICE, 1, 1), args)

    def _delta_inputs(self, dims: DeltaNetDims, rows: int, args: bytes) -> None:
        chosen = delta_shapes.inputs(dims)
        blocks, parts = ceil_div(32 * rows, chosen.threads), 2 * dims.key_heads + dims.heads + 1
        self._launch(
            chosen,
            (blocks, min(parts, ceil_div(24 * self._limits.multiprocessors, blocks)), 1),
            args,
        )

    def _delta_chunks(self, dims: DeltaNetDims, rows: int, args: bytes) -> None:
        self._launch(delta_shapes.solve(dims), (ceil_div(rows, CHUNK), dims.key_heads, 1), args)
        carry = delta_shapes.carry(self._limits, dims)
        self._launch(carry, (2 * dims.heads * dims.value_size // carry.threads, 1, 1), args)

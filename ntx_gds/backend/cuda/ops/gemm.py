"""Many tokens times up to three matrices: by our own tensor-core kernel, or by dequantising for cuBLAS.

Results stay in the workspace, described by the packed `GemmResults` struct of kernels/gemm/linear.cuh.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Protocol

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch import core as shapes
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.core import FEW_ROWS, Linear
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import ceil_div, round_up

# Up to the first count our kernel wins on every shape, and past the second cuBLAS does. Between, we measure.
ALWAYS_OURS, _ALWAYS_CUBLAS = 64, 512
_NO_PRODUCTS = bytes(128)


class Launcher(Protocol):
    """Queues work on the compute stream."""

    limits: shapes.Limits

    def launch(self, kernel: Kernel, grid: tuple[int, int, int], args: bytes) -> None:
        """`args` is the kernel's one struct."""

    def gemm(self, x: Tensor, weight: Tensor, out: int, out_stride: int) -> None:
        """Halves in, floats out: x @ weight.T, with rows `out_stride` floats apart."""

    def fastest(self, key: str, ways: Sequence[Callable[[], object]]) -> int:
        """Which of several repeatable ways is quickest. The answer for a key never changes."""


def address(tensor: Tensor | None) -> int:
    return tensor.address if tensor else 0


def formats_of(layers: Sequence[Linear]) -> tuple[Type, ...]:
    formats = tuple(layer.weight.type for layer in layers)
    return formats[:1] if len(set(formats)) == 1 else formats


def columns_of(layers: Sequence[Linear]) -> int:
    return layers[0].weight.shape[1]


def _starts(layers: Sequence[Linear]) -> list[int]:
    """Where each matrix's results start in a token's row of sums, and then that row's length."""
    return list(accumulate((round_up(layer.weight.shape[0], 8) for layer in layers), initial=0))


def pack_matrices(layers: Sequence[Linear]) -> bytes:
    packed = (
        struct.pack("3Q2i", weight.address, address(bias), address(scale), weight.shape[0], first)
        for (weight, bias, scale), first in zip(layers, _starts(layers), strict=False)
    )
    return b"".join(packed).ljust(96, b"\0")


class Gemm:
    def __init__(
        self, launcher: Launcher, space: Mapping[str, Tensor], sums: str, eps: float
    ) -> None:
        """`sums` names the part of the workspace for its results."""
        self._launcher, self._eps = launcher, eps
        self._sums, self._few_sums = space[sums], space.get(f"few_{sums}", space[sums])
        self._halves, self._token_scale, self._tile = (
            space["halves"],
            space["token_scale"],
            space["tile"],
        )

    def dequantize(self, blocks: Tensor, out: Tensor) -> None:
        self.convert(shapes.dequantize(blocks.type, out.type == Type.F16), blocks, out)

    def convert(self, chosen: Kernel, blocks: Tensor, out: Tensor) -> None:
        """Launches a kernel whose threads each take a run of 32 values."""
        runs = blocks.shape[0] * blocks.shape[1] // 32
        grid = min(ceil_div(runs, chosen.threads), 16 * self._launcher.limits.multiprocessors)
        self._launcher.launch(
            chosen, (grid, 1, 1), struct.pack("2Qq", blocks.address, out.address, runs)
        )

    def load(self, x: Tensor, norm: Tensor | None) -> None:
        """Makes x the input of the next `multiply`."""
        self._load(
            shapes.to_halves(x.shape[1], norm is not None, False), x.shape[0], _NO_PRODUCTS, x, norm
        )

    def load_gated(self, products: bytes, tokens: int, columns: int) -> None:
        """Makes SwiGLU of two matrices' products the input of the next `multiply`."""
        self._load(shapes.to_halves(columns, False, True), tokens, products, None, None)

    def finished(self, layers: Sequence[Linear]) -> bytes:
        """Describes what matvec has stored at the start of the sums."""
        return pack_matrices(layers) + struct.pack("2Q3i4x", self._sums.address, 0, 1, 1, 0)

    def multiply(self, layers: Sequence[Linear], tokens: int) -> bytes:
        if tokens > _ALWAYS_CUBLAS:
            return self._by_cublas(layers, tokens)
        columns = columns_of(layers)
        ours = shapes.matmul(
            self._launcher.limits, formats_of(layers), columns, shapes.token_tile(tokens)
        )
        assert ours, "every card has room for any three formats"
        ways = (
            lambda: self._by_kernel(ours, layers, tokens),
            lambda: self._by_cublas(layers, tokens),
        )
        if tokens <= ALWAYS_OURS:
            return ways[0]()
        matrices = " ".join(f"{layer.weight.type.name}:{layer.weight.shape[0]}" for layer in layers)
        return ways[
            self._launcher.fastest(f"{matrices} x{columns} x{round_up(tokens, 64)}", ways)
        ]()

    def _load(
        self, chosen: Kernel, tokens: int, products: bytes, x: Tensor | None, norm: Tensor | None
    ) -> None:
        rest = struct.pack(
            "5Qf4x", *map(address, (x, norm, self._halves, self._token_scale, None)), self._eps
        )
        self._launcher.launch(chosen, (tokens, 1, 1), products + rest)

    def _products(self, layers: Sequence[Linear], tokens: int, splits: int) -> bytes:
        rest = struct.pack(
            "2Q3i4x",
            self._sums.address,
            self._token_scale.address,
            splits,
            tokens,
            _starts(layers)[-1],
        )
        return pack_matrices(layers) + rest

    def _by_kernel(self, chosen: Kernel, layers: Sequence[Linear], tokens: int) -> bytes:
        token_blocks = ceil_div(tokens, chosen["BLOCK_TOKENS"])
        row_blocks = sum(
            ceil_div(layer.weight.shape[0], chosen.threads // 2 * chosen["WARP_TILES"])
            for layer in layers
        )
        room = (self._few_sums if tokens <= FEW_ROWS else self._sums).shape[0] // (
            tokens * _starts(layers)[-1]
        )
        splits = shapes.matmul_splits(
            self._launcher.limits, chosen, token_blocks * row_blocks, room
        )
        products = self._products(layers, tokens, splits)
        self._launcher.launch(
            chosen,
            (token_blocks, row_blocks, splits),
            products + struct.pack("Q", self._halves.address),
        )
        return products

    def _by_cublas(self, layers: Sequence[Linear], tokens: int) -> bytes:
        columns, starts = columns_of(layers), _starts(layers)
        x = self._halves.view(0, (tokens, columns), Type.F16)
        room = self._tile.shape[0] // columns // 128 * 128
        for (weight, _, _), start in zip(layers, starts, strict=False):
            count = weight.shape[0]
            step = (
                count
                if weight.type == Type.F16
                else round_up(ceil_div(count, ceil_div(count, room)), 128)
            )
            for first in range(0, count, step):
                part = weight.rows(first, min(step, count - first))
                if weight.type != Type.F16:
                    self.dequantize(part, part := self._tile.view(0, part.shape, Type.F16))
                self._launcher.gemm(x, part, self._sums.address + 4 * (start + first), starts[-1])
        return self._products(layers, tokens, 1)

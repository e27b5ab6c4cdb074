"""A typed view of device memory. It owns nothing and does no arithmetic."""

import math
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type


def bytes_of(kind: Type, values: int) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    return values // block_values * block_bytes


class Tensor(NamedTuple):
    address: int
    shape: tuple[int, ...]  # NumPy's order, contiguous
    type: Type = Type.I8

    @property
    def nbytes(self) -> int:
        return bytes_of(self.type, math.prod(self.shape))

    @property
    def row_bytes(self) -> int:
        return bytes_of(self.type, math.prod(self.shape[1:]))

    def rows(self, first: int, count: int) -> "Tensor":
        return Tensor(self.address + first * self.row_bytes, (count, *self.shape[1:]), self.type)

    def view(self, offset: int, shape: tuple[int, ...], kind: Type = Type.I8) -> "Tensor":
        """Another reading of the bytes from `offset` on."""
        return Tensor(self.address + offset, shape, kind)

"""A tensor is a typed view of device memory. It owns nothing and does no arithmetic."""

import math
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.modelfile.tensor_types import BLOCK_SIZES


def bytes_of(dtype: Type, num_values: int) -> int:
    """Returns the size of so many values, which must fill whole blocks of the type."""
    block_values, block_bytes = BLOCK_SIZES[dtype]
    return num_values // block_values * block_bytes


class Tensor(NamedTuple):
    """Contiguous values at an address. Untyped memory has the type I8."""

    address: int
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of ggml's
    type: Type = Type.I8

    @property
    def nbytes(self) -> int:
        return bytes_of(self.type, math.prod(self.shape))

    @property
    def row_bytes(self) -> int:
        """Returns the stride of the first axis."""
        return bytes_of(self.type, math.prod(self.shape[1:]))

    def rows(self, first: int, count: int) -> "Tensor":
        """Returns self[first : first + count]. It does not check the bounds."""
        return Tensor(self.address + first * self.row_bytes, (count, *self.shape[1:]), self.type)

    def view(self, offset: int, shape: tuple[int, ...], dtype: Type = Type.I8) -> "Tensor":
        """Reinterprets the memory from `offset` bytes on. It does not check the bounds."""
        return Tensor(self.address + offset, shape, dtype)

"""Binds kernels/cpu/matvec.h, which multiplies on the calling thread with the GPU's bits."""

import ctypes
from ctypes import c_int, c_size_t, c_void_p
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ntx_gds.modelfile.tensor_types import BLOCK_SIZES

_RUN_VALUES = 32
_INPUT_ALIGNMENT = 64


@dataclass(frozen=True)
class QuantizedInputs:
    """Inputs in the layout for one weight type. Only the library that made them can read them."""

    dtype: Type
    columns: int
    memory: NDArray[np.uint8]  # [input, byte]
    addresses: NDArray[np.uintp]  # of each input in `memory`


class Matvec:
    """Calls one build of the library. The calls release the GIL, and any thread may make them."""

    def __init__(self, library: ctypes.CDLL) -> None:
        row_bytes = ctypes.CFUNCTYPE(c_size_t, c_int, c_int)
        input_bytes = ctypes.CFUNCTYPE(c_size_t, c_int)
        quantize_input = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_int, c_void_p)
        dot_rows = ctypes.CFUNCTYPE(
            None, c_int, c_void_p, c_int, c_int, c_void_p, c_int, c_void_p, c_size_t
        )
        self._row_bytes = row_bytes(("row_bytes", library))
        self._input_bytes = input_bytes(("input_bytes", library))
        self._quantize_input = quantize_input(("quantize_input", library))
        self._dot_rows = dot_rows(("dot_rows", library))

    def row_bytes(self, dtype: Type, columns: int) -> int:
        """Returns the size of a row of weights, or 0 if the library does not know the type."""
        return int(self._row_bytes(dtype, columns))

    def quantize(self, dtype: Type, x: NDArray[np.float32]) -> QuantizedInputs:
        """Quantises each row of `x` for weights of this type."""
        num_inputs, columns = x.shape
        block_values, _ = BLOCK_SIZES[dtype]
        multiple = max(block_values, _RUN_VALUES)
        if columns == 0 or columns % multiple:
            raise ValueError(
                f"a {dtype.name} row holds a positive multiple of {multiple} values, not {columns}"
            )
        if self.row_bytes(dtype, columns) == 0:
            raise ValueError(f"the CPU kernels cannot multiply by {dtype.name} weights")

        size = self._input_bytes(columns)
        padded = np.empty(num_inputs * size + _INPUT_ALIGNMENT, np.uint8)
        start = -padded.ctypes.data % _INPUT_ALIGNMENT
        memory = padded[start : start + num_inputs * size].reshape(num_inputs, size)
        addresses = np.array([row.ctypes.data for row in memory], np.uintp)
        for values, address in zip(np.ascontiguousarray(x, np.float32), addresses, strict=True):
            self._quantize_input(dtype, values.ctypes.data, columns, int(address))
        return QuantizedInputs(dtype, columns, memory, addresses)

    def dot_rows(self, rows: NDArray[np.uint8], inputs: QuantizedInputs) -> NDArray[np.float32]:
        """Returns the dot products [input, row] with weights of shape [row, byte]."""
        row_bytes = self.row_bytes(inputs.dtype, inputs.columns)
        if rows.ndim != 2 or rows.shape[1] * rows.itemsize != row_bytes:
            raise ValueError(f"expected rows of {row_bytes} bytes, not the shape {rows.shape}")
        rows = np.ascontiguousarray(rows)
        num_inputs = len(inputs.addresses)
        dots = np.empty((num_inputs, len(rows)), np.float32)
        self._dot_rows(
            inputs.dtype,
            rows.ctypes.data,
            len(rows),
            inputs.columns,
            inputs.addresses.ctypes.data,
            num_inputs,
            dots.ctypes.data,
            len(rows),
        )
        return dots

"""Calls the matrix products and the dequantiser of kernels/cpu/backend/."""

import ctypes
from ctypes import c_bool, c_int, c_size_t, c_void_p

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.native.floats import address_of, contiguous_floats
from ntx_gds.native.thread_pool import ThreadPool

COLUMN_MULTIPLE = 32
# With more inputs than this, it pays to dequantise the weights. The two ways round differently, so
# nothing but the number of inputs may choose between them.
MAX_QUANTIZED_INPUTS = 16

_MATMUL_ARGUMENTS = (c_void_p, c_int, c_void_p, c_int, c_int, c_void_p, c_int, c_void_p)
_DEQUANTIZE_ARGUMENTS = (c_int, c_void_p, c_size_t, c_int, c_int, c_void_p, c_size_t)


class Matmul:
    """Multiplies by weights of any type where they lie, on a pool's threads."""

    def __init__(self, library: ctypes.CDLL, pool: ThreadPool) -> None:
        self._pool = pool
        self._quantized = library.matmul_quantized
        self._dequantized = library.matmul_dequantized
        for function in (self._quantized, self._dequantized):
            function.argtypes = _MATMUL_ARGUMENTS
            function.restype = c_bool
        self._dequantize_rows = library.dequantize_rows
        self._dequantize_rows.argtypes = _DEQUANTIZE_ARGUMENTS
        self._dequantize_rows.restype = None

    def __call__(self, x: Array, address: int, dtype: Type, num_rows: int) -> Array:
        """Returns x @ weights.T, for so many rows of weights at `address`. Blocks.

        `x` is [input, column], and its columns are a multiple of COLUMN_MULTIPLE.
        """
        x = contiguous_floats(x)
        num_inputs, columns = x.shape
        out = np.empty((num_inputs, num_rows), np.float32)
        multiply = self._quantized if num_inputs <= MAX_QUANTIZED_INPUTS else self._dequantized
        pool = self._pool.handle
        if not multiply(
            pool, dtype, address, num_rows, columns, address_of(x), num_inputs, address_of(out)
        ):
            raise MemoryError(f"There is no memory for a copy of {num_inputs} rows of inputs.")
        return out

    def dequantize(self, blocks: Array, dtype: Type, columns: int) -> Array:
        """Returns contiguous weights, [row, byte], as float32. `columns` is as for a product."""
        num_rows, row_bytes = blocks.shape
        out = np.empty((num_rows, columns), np.float32)
        self._dequantize_rows(
            dtype, address_of(blocks), row_bytes, num_rows, columns, address_of(out), columns
        )
        return out

"""Estimates a pass's time on the CPU backend, from short runs of its matmul."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.base import PassEstimator, best_seconds
from ntx_gds.backend.tensor import Tensor, bytes_of
from ntx_gds.native.matmul import Matmul
from ntx_gds.sizes import MIB

_COLUMNS = 2048
# One row is bound by memory, so its matrix is larger than most caches. More rows are bound by
# arithmetic, and take a smaller matrix, down to one that still has work for every thread.
_ONE_ROW_BYTES = 128 * MIB
_MIN_MATRIX_ROWS = 3072
# Beyond this many rows, the time is in proportion to them.
_MAX_TIMED_ROWS = 128
# Weights made of this byte are normal numbers in every type. Subnormal ones would be slower.
_WEIGHT_BYTE = 0x3C


def pass_estimator(matmul: Matmul) -> PassEstimator:
    """Returns an estimator that times each weight type and number of rows once."""

    @cache
    def seconds_per_weight(dtype: Type, num_rows: int) -> float:
        row_bytes = bytes_of(dtype, _COLUMNS)
        matrix_rows = max(_ONE_ROW_BYTES // num_rows**2 // row_bytes, _MIN_MATRIX_ROWS)
        matrix = np.full((matrix_rows, row_bytes), _WEIGHT_BYTE, np.uint8)
        x = np.ones((num_rows, _COLUMNS), np.float32)
        seconds = best_seconds(lambda: matmul(x, matrix.ctypes.data, dtype, matrix_rows), runs=2)
        return seconds / (matrix_rows * _COLUMNS)

    def estimate(matrices: Sequence[Tensor], num_rows: int) -> float:
        timed_rows = min(num_rows, _MAX_TIMED_ROWS)
        seconds = 0.0
        for matrix in matrices:
            seconds += math.prod(matrix.shape) * seconds_per_weight(matrix.type, timed_rows)
        return seconds * num_rows / timed_rows

    return estimate

"""Passes NumPy's arrays of floats to C."""

import ctypes

import numpy as np

from ntx_gds.arrays import Array

_NO_BYTES = ctypes.c_char * 0


def contiguous_floats(values: Array) -> Array:
    """Returns the array itself, or else a copy, as writable float32 in C's order."""
    if values.dtype == np.float32 and values.flags.carray:
        return values
    return np.array(values, np.float32, order="C")


def address_of(values: Array) -> int:
    """Returns the address of a contiguous, writable array, which the caller must keep alive.

    This is faster than `values.ctypes.data`, and a token takes a thousand addresses.
    """
    return ctypes.addressof(_NO_BYTES.from_buffer(values.data))

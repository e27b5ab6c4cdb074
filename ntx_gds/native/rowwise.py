"""Calls the small steps of kernels/cpu/backend/rowwise.h. Each returns a new array."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_size_t, c_void_p

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.native.floats import address_of, contiguous_floats


class Rowwise:
    """Runs the steps on the calling thread."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._rms_norm = library.rms_norm_rows
        self._rms_norm.argtypes = (c_void_p, c_void_p, c_size_t, c_int, c_float, c_void_p)
        self._rope = library.rope_rows
        self._rope.argtypes = (c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_bool)
        self._swiglu = library.swiglu_values
        self._swiglu.argtypes = (c_void_p, c_void_p, c_size_t, c_void_p)
        self._geglu = library.geglu_values
        self._geglu.argtypes = self._swiglu.argtypes
        for function in (self._rms_norm, self._rope, self._swiglu, self._geglu):
            function.restype = None

    def rms_norm(self, x: Array, weight_address: int, eps: float) -> Array:
        """Norms the last axis of x, and multiplies it by the float32 weights at that address."""
        x = contiguous_floats(x)
        columns = x.shape[-1]
        num_rows = x.size // columns
        out = np.empty_like(x)
        self._rms_norm(address_of(x), weight_address, num_rows, columns, eps, address_of(out))
        return out

    def rope(self, heads: Array, cos_sin_address: int, num_pairs: int, is_neox: bool) -> Array:
        """Rotates heads, [row, head, value], by the float32 [row, pair, 2] at that address."""
        rotated = np.array(heads, np.float32, order="C")
        num_rows, num_heads, head_dim = rotated.shape
        self._rope(
            address_of(rotated), cos_sin_address, num_rows, num_heads, head_dim, num_pairs, is_neox
        )
        return rotated

    def swiglu(self, gate: Array, up: Array) -> Array:
        """Returns silu(gate) * up, for two arrays of the same shape."""
        return _apply_gate(self._swiglu, gate, up)

    def geglu(self, gate: Array, up: Array) -> Array:
        """Returns gelu(gate) * up, for two arrays of the same shape."""
        return _apply_gate(self._geglu, gate, up)


def _apply_gate(function: Callable[..., None], gate: Array, up: Array) -> Array:
    gate = contiguous_floats(gate)
    up = contiguous_floats(up)
    out = np.empty_like(gate)
    function(address_of(gate), address_of(up), gate.size, address_of(out))
    return out

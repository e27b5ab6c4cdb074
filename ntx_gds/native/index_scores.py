"""Calls the indexer's scoring of kernels/cpu/backend/index_scores.h."""

import ctypes
from ctypes import c_int, c_void_p

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.native.floats import address_of, contiguous_floats
from ntx_gds.native.thread_pool import ThreadPool

_DIM_MULTIPLE = 16
_MAX_DIM = 256


class _Args(ctypes.Structure):
    """Repeats the struct `IndexScores`, whose header describes the fields."""

    _fields_ = (
        ("q", c_void_p),
        ("weights", c_void_p),
        ("keys", c_void_p),
        ("scores", c_void_p),
        ("num_keys", c_int),
        ("n_head", c_int),
        ("head_dim", c_int),
    )


def supports_index_dim(size: int) -> bool:
    """Tells whether the kernel can take keys of this size."""
    return size % _DIM_MULTIPLE == 0 and size <= _MAX_DIM


class IndexScores:
    """Scores one row's keys on a pool's threads."""

    def __init__(self, library: ctypes.CDLL, pool: ThreadPool) -> None:
        self._pool = pool
        self._score = library.index_scores
        self._score.argtypes = (c_void_p, ctypes.POINTER(_Args))
        self._score.restype = None

    def __call__(self, q: Array, weights: Array, key_addresses: Array) -> Array:
        """Takes q as [head, head_dim], and the int64 address of each FP16 key. Blocks."""
        q = contiguous_floats(q)
        weights = contiguous_floats(weights)
        scores = np.empty(len(key_addresses), np.float32)
        args = _Args(
            q=address_of(q),
            weights=address_of(weights),
            keys=key_addresses.ctypes.data,
            scores=address_of(scores),
            num_keys=len(scores),
            n_head=q.shape[0],
            head_dim=q.shape[1],
        )
        self._score(self._pool.handle, args)
        return scores

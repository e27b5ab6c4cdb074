"""Calls the attention of kernels/cpu/backend/attention.h."""

import ctypes
from ctypes import c_bool, c_float, c_int, c_size_t, c_void_p

from ntx_gds.native.thread_pool import ThreadPool

_HEAD_DIM_MULTIPLE = 16
_MAX_HEAD_DIM = 640


class AttentionArgs(ctypes.Structure):
    """Repeats the struct `Attention`, whose header describes the fields."""

    _fields_ = (
        ("q", c_void_p),
        ("out", c_void_p),
        ("sinks", c_void_p),
        ("cache", c_void_p),
        ("tiles", c_void_p),
        ("visible", c_void_p),
        ("tree_mask", c_void_p),
        ("page_table", c_void_p),
        ("picks", c_void_p),
        ("page_stride", c_size_t),
        ("num_tiles", c_int),
        ("mask_words", c_int),
        ("table_pages", c_int),
        ("max_picks", c_int),
        ("n_head", c_int),
        ("n_head_kv", c_int),
        ("head_dim", c_int),
        ("v_dim", c_int),
        ("v_start", c_int),
        ("slot_values", c_int),
        ("slot_bytes", c_int),
        ("window", c_int),
        ("scale", c_float),
        ("is_q8_0", c_bool),
    )


def supports_head_dim(size: int) -> bool:
    """Tells whether the kernel can take keys or values of this size."""
    return size % _HEAD_DIM_MULTIPLE == 0 and size <= _MAX_HEAD_DIM


class PagedAttention:
    """Computes attention on a pool's threads."""

    def __init__(self, library: ctypes.CDLL, pool: ThreadPool) -> None:
        self._pool = pool
        self._attend = library.paged_attention
        self._attend.argtypes = (c_void_p, ctypes.POINTER(AttentionArgs))
        self._attend.restype = None

    def __call__(self, args: AttentionArgs) -> None:
        """Fills `args.out`, which must not overlap `args.q`. Blocks."""
        self._attend(self._pool.handle, args)

"""Lays out the mailbox for the host. kernels/cores/mailbox.h defines it, and explains its use."""

import ctypes
import enum

from ntx_gds.sizes import round_up

MAX_JOB_ROWS = 16
MAX_JOB_PAIRS = 512
RESULT_BUFFERS = 4

_FLOAT_BYTES = ctypes.sizeof(ctypes.c_float)
_ALIGNMENT_FLOATS = 32


class JobKind(enum.IntEnum):
    MATRICES = 0
    EXPERTS = 1


class JobMatrix(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int),
        ("rows", ctypes.c_int),
        ("columns", ctypes.c_int),
        ("padding", ctypes.c_int),
    ]


class JobPair(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p * 3),
        ("scales", ctypes.c_float * 2),
        ("token", ctypes.c_int),
        ("padding", ctypes.c_int),
    ]


class Job(ctypes.Structure):
    _fields_ = [
        ("kind", ctypes.c_int),
        ("num_tokens", ctypes.c_int),
        ("num_pairs", ctypes.c_int),
        ("has_biases", ctypes.c_int),
        ("first_down_row", ctypes.c_int),
        ("is_untimed", ctypes.c_int),
        ("gate_function", ctypes.c_int),
        ("gate_limit", ctypes.c_float),
        ("matrices", JobMatrix * 3),
        ("pairs", JobPair * MAX_JOB_PAIRS),
    ]


class Mailbox(ctypes.Structure):
    """Is the mailbox's start. The inputs follow it, and then the result buffers."""

    _fields_ = [
        ("posted", ctypes.c_longlong),
        ("passes_ended", ctypes.c_longlong),
        ("input_floats", ctypes.c_longlong),
        ("result_floats", ctypes.c_longlong),
        ("padding_after_posted", ctypes.c_longlong * 12),
        ("gated", ctypes.c_longlong),
        ("padding_after_gated", ctypes.c_longlong * 15),
        ("done", ctypes.c_longlong),
        ("padding_after_done", ctypes.c_longlong * 15),
        ("job", Job),
        ("padding_after_job", ctypes.c_longlong * 3),
    ]


INPUTS_OFFSET = ctypes.sizeof(Mailbox)


def padded_floats(num_floats: int) -> int:
    """Rounds up the size of the inputs or of a result buffer, as the mailbox requires."""
    return round_up(num_floats, _ALIGNMENT_FLOATS)


def mailbox_bytes(input_floats: int, result_floats: int) -> int:
    num_floats = padded_floats(input_floats) + RESULT_BUFFERS * padded_floats(result_floats)
    return INPUTS_OFFSET + _FLOAT_BYTES * num_floats

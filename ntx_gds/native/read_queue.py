"""Lays out the read queue for the host. kernels/disk/read_queue.h defines and explains it."""

import ctypes
import enum

MAX_URGENT_READS = 512
MAX_GUESSES = 32
NUM_TICKETS = MAX_URGENT_READS + MAX_GUESSES
QUEUE_COMMANDS = 1024


class CommandKind(enum.IntEnum):
    READ_TO_RAM = 0
    READ_TO_VRAM = 1
    GUESS_TO_RAM = 2
    HURRY = 3
    DROP = 4
    MORE_FOLLOW = 5


class ReadCommand(ctypes.Structure):
    _fields_ = [
        ("target", ctypes.c_longlong),
        ("expert", ctypes.c_int),
        ("ticket", ctypes.c_short),
        ("kind", ctypes.c_short),
    ]


class ReadQueue(ctypes.Structure):
    _fields_ = [
        ("posted", ctypes.c_longlong),
        ("padding_after_posted", ctypes.c_longlong * 15),
        ("stalled", ctypes.c_longlong),
        ("padding_after_stalled", ctypes.c_longlong * 15),
        ("ended", ctypes.c_longlong * NUM_TICKETS),
        ("commands", ReadCommand * QUEUE_COMMANDS),
    ]

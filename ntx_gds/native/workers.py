"""Runs the native threads that compute a mailbox's jobs. Their code is in kernels/cpu/workers."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.tensor_types import TYPES_BY_NUMBER
from ntx_gds.native.library import InstructionSet, Signatures, declare_functions, load_library
from ntx_gds.native.mailbox import Mailbox, mailbox_bytes, padded_floats

MAX_JOB_COLUMNS = 65536  # The workers ignore a job with wider matrices.

_WEIGHT_TYPE_LIMIT = 64
_SECONDS_PER_NS = 1e-9


class WorkerCounters(NamedTuple):
    """Holds running totals. A type that the workers have not met yet has no entry.

    A chunk of rows counts once, even if it was computed twice. It is counted before its job is
    done, unless its worker was descheduled at that moment. The same goes for a job.
    """

    jobs: int
    job_s: float  # from the first sight of each job until it was done or withdrawn
    nbytes: dict[Type, int]  # the weights of the finished chunks
    busy_s: dict[Type, float]  # the time that those chunks took, summed over the threads


class _NativeCounters(ctypes.Structure):
    _fields_ = [
        ("jobs", ctypes.c_int64),
        ("job_ns", ctypes.c_int64),
        ("weight_bytes", ctypes.c_int64 * _WEIGHT_TYPE_LIMIT),
        ("busy_ns", ctypes.c_int64 * _WEIGHT_TYPE_LIMIT),
    ]


class MailboxWorkers:
    """Owns a thread on each of `cpus`. They sleep until a pass begins.

    A descheduled worker may read the weights of a job long after it ended. So all weights that
    were ever posted must stay mapped until `close` returns.

    Args:
        memory: Zeroed, page-aligned bytes, at least `mailbox_bytes` of them.
        yield_cpus: Runs the threads under SCHED_IDLE, so that other programs lose no CPU time.
    """

    def __init__(
        self,
        memory: Array,
        input_floats: int,
        result_floats: int,
        cpus: Sequence[int],
        instruction_set: InstructionSet | None = None,
        *,
        yield_cpus: bool = True,
    ) -> None:
        if memory.nbytes < mailbox_bytes(input_floats, result_floats):
            raise ValueError("the memory is too small for the mailbox")
        if memory.ctypes.data % mmap.PAGESIZE:
            raise ValueError("the mailbox must be page-aligned")
        if not cpus or min(cpus) < 0:
            raise ValueError(f"the workers need a list of CPUs, not {cpus}")
        mailbox = Mailbox.from_buffer(memory.data)
        mailbox.input_floats = padded_floats(input_floats)
        mailbox.result_floats = padded_floats(result_floats)

        self._library = _declared_library(instruction_set)
        self._pool = self._library.workers_create(memory.ctypes.data, len(cpus))
        if not self._pool:
            raise _cannot_start(len(cpus), "there is not enough memory")
        # At exit the threads stop before the interpreter unmaps anything. The pool itself stays,
        # since a daemon thread may still call this object.
        self._stop = weakref.finalize(self, _stop_threads, self._library, self._pool, memory)
        destroy = weakref.finalize(self, _destroy_pool, self._library, self._pool, self._stop)
        destroy.atexit = False

        cpu_array = (ctypes.c_int * len(cpus))(*cpus)
        error = self._library.workers_start(self._pool, cpu_array, yield_cpus)
        if error:
            raise _cannot_start(len(cpus), os.strerror(error))

    def begin_pass(self) -> int:
        """Wakes the workers, and returns the number of passes begun.

        They spin until the mailbox's `passes_ended` reaches that number, and 5 ms more.
        """
        return int(self._library.workers_begin_pass(self._pool))

    def counters(self) -> WorkerCounters:
        """Returns the totals so far. It does not block, and works after `close` too."""
        totals = _NativeCounters()
        self._library.workers_read_counters(self._pool, totals)
        nbytes = {}
        busy_s = {}
        for number in np.frombuffer(totals.weight_bytes, np.int64).nonzero()[0].tolist():
            weight_type = TYPES_BY_NUMBER[number]
            nbytes[weight_type] = totals.weight_bytes[number]
            busy_s[weight_type] = totals.busy_ns[number] * _SECONDS_PER_NS
        return WorkerCounters(totals.jobs, totals.job_ns * _SECONDS_PER_NS, nbytes, busy_s)

    def close(self) -> None:
        """Joins the threads. They drop any job that is under way."""
        self._stop()


def _stop_threads(library: ctypes.CDLL, pool: int, memory: Array) -> None:
    """Takes the mailbox's memory only so that it outlives the threads."""
    library.workers_stop(pool)


def _destroy_pool(library: ctypes.CDLL, pool: int, stop: Callable[[], object]) -> None:
    """Stops the threads first, as the order of an object's finalizers is not defined."""
    stop()
    library.workers_destroy(pool)


def _cannot_start(num_threads: int, cause: str) -> NtxError:
    return NtxError(
        f"Cannot start {num_threads} threads for the CPU's cores: {cause}. "
        "Raise the limits on threads and memory (`ulimit -u`, `ulimit -v`, the cgroup's pids.max), "
        "or pass a lower --threads."
    )


@cache
def _declared_library(instruction_set: InstructionSet | None) -> ctypes.CDLL:
    """Returns the library, with the signatures of workers.h."""
    library = load_library(instruction_set)
    pointer = ctypes.c_void_p
    signatures: Signatures = {
        "workers_create": (pointer, [pointer, ctypes.c_int]),
        "workers_start": (ctypes.c_int, [pointer, ctypes.POINTER(ctypes.c_int), ctypes.c_bool]),
        "workers_begin_pass": (ctypes.c_int64, [pointer]),
        "workers_read_counters": (None, [pointer, ctypes.POINTER(_NativeCounters)]),
        "workers_stop": (None, [pointer]),
        "workers_destroy": (None, [pointer]),
    }
    declare_functions(library, signatures)
    return library

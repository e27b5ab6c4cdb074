"""Runs the native threads that serve a read queue. Their code is in kernels/cpu/reader."""

import ctypes
import enum
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.open_file import Stamp
from ntx_gds.native.library import Signatures, declare_functions, load_library
from ntx_gds.native.read_queue import ReadQueue
from ntx_gds.native.routes import ReadFunction, Route

VramRoute = Route  # Its targets are offsets in the VRAM pool.

MAX_DEPTH = 32  # Each drive brings this many reading threads, up to the limit below.
_MAX_THREADS = 128
_ROUTE_COUNT = 2
_SECONDS_PER_NS = 1e-9


class ReadTotals(NamedTuple):
    """Holds running totals. Guesses count too, and a piece that was repeated counts once."""

    nbytes: int
    busy_s: float  # the time during which any read was open
    urgent_s: float  # the time during which an urgent read was open


class DriveTotals(NamedTuple):
    """Holds running totals of the time in which a drive had an urgent piece in flight."""

    nbytes: int
    busy_s: float


class DriveFiles(NamedTuple):
    """Holds the descriptors of one drive's copy of the files, and their handles for each route."""

    gb_s: float
    descriptors: Sequence[int]
    handles: Sequence[Sequence[int]]  # [file][route]


class Incident(ctypes.Structure):
    """Describes a piece that failed, was short, or left its file with a stamp that is not trusted.

    `result` is the number of bytes read, or the route's error code negated.
    """

    _fields_ = [
        ("drive", ctypes.c_int),
        ("file", ctypes.c_int),
        ("route", ctypes.c_int),
        ("num_repeats", ctypes.c_int),
        ("nbytes", ctypes.c_longlong),
        ("result", ctypes.c_longlong),
        ("has_new_stamp", ctypes.c_bool),
    ]


class Verdict(enum.IntEnum):
    FAIL_READER = 0
    REPEAT_PIECE = 1
    ACCEPT_PIECE = 2


_Judge = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Incident))


class _Stamp(ctypes.Structure):
    _fields_ = [
        ("size", ctypes.c_longlong),
        ("mtime_ns", ctypes.c_longlong),
        ("ctime_ns", ctypes.c_longlong),
    ]


class _Source(ctypes.Structure):
    _fields_ = [
        ("descriptor", ctypes.c_longlong),
        ("handles", ctypes.c_longlong * _ROUTE_COUNT),
        ("trusted_stamp", _Stamp),
    ]


class _Route(ctypes.Structure):
    _fields_ = [("read", ReadFunction), ("context", ctypes.c_void_p)]


class _ReaderSetup(ctypes.Structure):
    _fields_ = [
        ("queue", ctypes.c_void_p),
        ("extents", ctypes.c_void_p),
        ("first_extents", ctypes.c_void_p),
        ("sources", ctypes.POINTER(_Source)),
        ("drive_gb_s", ctypes.POINTER(ctypes.c_double)),
        ("num_experts", ctypes.c_int),
        ("num_files", ctypes.c_int),
        ("num_drives", ctypes.c_int),
        ("num_threads", ctypes.c_int),
        ("routes", _Route * _ROUTE_COUNT),
        ("judge", _Judge),
    ]


class _ReaderTotals(ctypes.Structure):
    _fields_ = [
        ("nbytes", ctypes.c_longlong),
        ("busy_ns", ctypes.c_longlong),
        ("urgent_ns", ctypes.c_longlong),
    ]


class _DriveTotals(ctypes.Structure):
    _fields_ = [("nbytes", ctypes.c_longlong), ("busy_ns", ctypes.c_longlong)]


class NativeReader:
    """Owns the threads. Its methods are the functions of reader.h, which describes them.

    The caller must call `stop`, and keep the descriptors open and all targets mapped until then.

    Args:
        queue_memory: Zeroed, page-aligned bytes that hold a `ReadQueue`.
        experts: Each expert's extents, as (file, file offset, size, offset in the slot).
        routes: The route to RAM, and then the route to VRAM if there is one.
        judge: Decides what follows an incident. It runs on reading threads, and must not raise.
    """

    def __init__(
        self,
        queue_memory: Array,
        experts: Sequence[Sequence[tuple[int, int, int, int]]],
        drives: Sequence[DriveFiles],
        routes: Sequence[Route],
        judge: Callable[[Incident], Verdict],
    ) -> None:
        if queue_memory.nbytes < ctypes.sizeof(ReadQueue):
            raise ValueError("the memory is too small for the read queue")
        if queue_memory.ctypes.data % mmap.PAGESIZE:
            raise ValueError("the read queue must be page-aligned")
        extents = np.array([extent for expert in experts for extent in expert], np.int64)
        first_extents = np.cumsum([0, *map(len, experts)], dtype=np.int32)
        sources = [
            _Source(descriptor, tuple(handles))
            for drive in drives
            for descriptor, handles in zip(drive.descriptors, drive.handles, strict=True)
        ]
        self._setup = _ReaderSetup(
            queue=queue_memory.ctypes.data,
            extents=extents.ctypes.data,
            first_extents=first_extents.ctypes.data,
            sources=(_Source * len(sources))(*sources),
            drive_gb_s=(ctypes.c_double * len(drives))(*(drive.gb_s for drive in drives)),
            num_experts=len(experts),
            num_files=len(drives[0].descriptors),
            num_drives=len(drives),
            num_threads=min(MAX_DEPTH * len(drives), _MAX_THREADS),
            routes=tuple(_Route(route.function, route.context) for route in routes),
            judge=_Judge(lambda incident: judge(incident.contents)),
        )
        self._kept_alive: tuple[object, ...] = (queue_memory, extents, first_extents, routes)

        self._library = _declared_library()
        self._reader = self._library.reader_create(self._setup)
        if not self._reader:
            raise MemoryError
        destroy = weakref.finalize(self, self._library.reader_destroy, self._reader)
        destroy.atexit = False  # A daemon thread may still call this object.

    def start(self, poller_cpus: Sequence[int]) -> None:
        cpu_array = (ctypes.c_int * len(poller_cpus))(*poller_cpus)
        error = self._library.reader_start(self._reader, cpu_array, len(poller_cpus))
        if error:
            raise NtxError(
                f"Cannot start {self._setup.num_threads} threads to read experts from disk: "
                f"{os.strerror(error)}. Raise the limits on threads and memory "
                "(`ulimit -u`, `ulimit -v`, the cgroup's pids.max)."
            )

    def begin_pass(self) -> None:
        self._library.reader_begin_pass(self._reader)

    def end_pass(self) -> bool:
        return bool(self._library.reader_end_pass(self._reader))

    def settle(self) -> bool:
        return bool(self._library.reader_settle(self._reader))

    def tune_drive(self, drive: int, piece_bytes: int, depth: int) -> None:
        self._library.reader_tune_drive(self._reader, drive, piece_bytes, depth)

    def set_working(self, drive: int, is_working: bool) -> None:
        self._library.reader_set_working(self._reader, drive, is_working)

    def trust_stamp(self, drive: int, file: int, stamp: Stamp) -> None:
        native_stamp = _Stamp(stamp.size, stamp.mtime_ns, stamp.ctime_ns)
        self._library.reader_trust_stamp(self._reader, drive, file, native_stamp)

    def totals(self) -> ReadTotals:
        totals = _ReaderTotals()
        self._library.reader_read_totals(self._reader, totals)
        busy_s = totals.busy_ns * _SECONDS_PER_NS
        urgent_s = totals.urgent_ns * _SECONDS_PER_NS
        return ReadTotals(totals.nbytes, busy_s, urgent_s)

    def drive_totals(self, drive: int) -> DriveTotals:
        totals = _DriveTotals()
        self._library.reader_read_drive_totals(self._reader, drive, totals)
        return DriveTotals(totals.nbytes, totals.busy_ns * _SECONDS_PER_NS)

    def stop(self) -> None:
        self._library.reader_stop(self._reader)
        self._kept_alive = ()


@cache
def _declared_library() -> ctypes.CDLL:
    """Returns the library, with the signatures of reader.h."""
    library = load_library()
    reader = ctypes.c_void_p
    index = ctypes.c_int
    signatures: Signatures = {
        "reader_create": (reader, [ctypes.POINTER(_ReaderSetup)]),
        "reader_start": (ctypes.c_int, [reader, ctypes.POINTER(ctypes.c_int), ctypes.c_int]),
        "reader_begin_pass": (None, [reader]),
        "reader_end_pass": (ctypes.c_bool, [reader]),
        "reader_settle": (ctypes.c_bool, [reader]),
        "reader_tune_drive": (None, [reader, index, ctypes.c_longlong, ctypes.c_int]),
        "reader_set_working": (None, [reader, index, ctypes.c_bool]),
        "reader_trust_stamp": (None, [reader, index, index, ctypes.POINTER(_Stamp)]),
        "reader_read_totals": (None, [reader, ctypes.POINTER(_ReaderTotals)]),
        "reader_read_drive_totals": (None, [reader, index, ctypes.POINTER(_DriveTotals)]),
        "reader_stop": (None, [reader]),
        "reader_destroy": (None, [reader]),
    }
    declare_functions(library, signatures)
    return library

"""Reads many small rows of a file on the native threads of kernels/cpu/rows/row_reader.c."""

import os
from ctypes import c_int, c_void_p

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.open_file import OpenFile, read_error
from ntx_gds.native.library import Signatures, declare_functions, load_library

_QUEUE_DEPTH = 64  # An NVMe drive needs about so many small reads in flight to reach its rate.
_ROWS_PAST_END = -1

_SIGNATURES: Signatures = {
    "row_reader_open": (c_void_p, [c_int, c_int, c_int]),
    "row_reader_close": (None, [c_void_p]),
    "row_reader_start": (None, [c_void_p, c_void_p, c_int, c_void_p]),
    "row_reader_wait": (c_int, [c_void_p]),
}


class RowReader:
    """Has one job at a time, which reads through the page cache. It must be closed."""

    def __init__(self, file: OpenFile, row_bytes: int) -> None:
        self._file = file
        self._row_bytes = row_bytes
        self._library = load_library()
        declare_functions(self._library, _SIGNATURES)
        # The threads use these two, so they stay alive until the job has ended.
        self._offsets: Array = np.empty(0, np.int64)
        self._rows: Array = np.empty((0, row_bytes), np.uint8)
        self._handle = self._library.row_reader_open(file.descriptor, row_bytes, _QUEUE_DEPTH)
        if not self._handle:
            raise NtxError(f"cannot open {file.path} once more. Raise the limit with `ulimit -n`.")

    def close(self) -> None:
        if self._handle:
            self._library.row_reader_close(self._handle)
            self._handle = None

    def start(self, offsets: Array) -> None:
        """Starts to read the row at each file offset. It drops what is left of an earlier job."""
        assert self._handle
        offsets = np.ascontiguousarray(offsets, np.int64)
        rows = np.empty((len(offsets), self._row_bytes), np.uint8)
        earlier_job = self._offsets, self._rows  # It is in use until the call returns.
        self._offsets = offsets
        self._rows = rows
        self._library.row_reader_start(
            self._handle, offsets.ctypes.data, len(offsets), rows.ctypes.data
        )
        del earlier_job

    def wait(self) -> Array:
        """Returns the job's rows, as uint8 [row, byte]. Blocks.

        Raises NtxError if a read has failed, or if the file has changed.
        """
        assert self._handle
        error = self._library.row_reader_wait(self._handle)
        self._file.check_unchanged()
        if error == _ROWS_PAST_END:
            raise read_error(self._file.path, "it ended early")
        if error:
            raise read_error(self._file.path, os.strerror(error))
        return self._rows

"""Compares every byte of a mirror with its original."""

import time
from collections.abc import Generator
from contextlib import closing

import numpy as np

from ntx_gds.errors import NtxError
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import HostReader
from ntx_gds.modelfile.open_file import OpenFile, Stamp
from ntx_gds.report import Reporter
from ntx_gds.sizes import MIB

_CHUNK_BYTES = 64 * MIB


class MismatchError(NtxError):
    """Reports that a mirror is not a copy of its original."""

    def __init__(self, mirror: OpenFile, original: OpenFile, where: str) -> None:
        super().__init__(
            f"The mirror {mirror.path} differs from {original.path} {where}. "
            "Copy the model again, or drop that --mirror."
        )
        self.where = where


def settled_stamp(file: OpenFile) -> Stamp:
    """Returns a stamp that any later write will change. It may sleep for a tick of the clock."""
    stamp = file.stamp()
    time.sleep(stamp.unsettled_s)
    return stamp


def compare_files(original: OpenFile, mirror: OpenFile) -> Generator[int, None, None]:
    """Yields the size of each chunk that matches. Raises MismatchError at the first difference."""
    original_buffer = host_array(_CHUNK_BYTES)
    mirror_buffer = host_array(_CHUNK_BYTES)
    files = {original.path: original, mirror.path: mirror}
    with closing(HostReader(files, "direct", Reporter())) as reader:
        for offset in range(0, original.size, _CHUNK_BYTES):
            nbytes = min(_CHUNK_BYTES, original.size - offset)
            original_read = reader.start(original.path, offset, nbytes, original_buffer)
            mirror_read = reader.start(mirror.path, offset, nbytes, mirror_buffer)
            original_read.wait()
            mirror_read.wait()

            differs = np.not_equal(original_buffer[:nbytes], mirror_buffer[:nbytes])
            if differs.any():
                first_difference = offset + int(differs.argmax())
                raise MismatchError(mirror, original, f"at byte {first_difference:,}")
            yield nbytes

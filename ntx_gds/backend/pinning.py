"""Pins large ranges of RAM, in pieces where the driver limits how much may be pinned.

WSL2 has such a limit, of about half the machine's RAM or less. Memory beyond it stays pageable.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import PIECE_BYTES, READ_THREADS
from ntx_gds.report import Reporter
from ntx_gds.sizes import MIB, format_size

# KvikIO's bounce buffers and the driver's own buffers are pinned later, and have no pageable
# fallback. So weights never take this last part of a limit.
HEADROOM_BYTES = 2 * READ_THREADS * PIECE_BYTES + 64 * MIB


class Pinner:
    """Pins as many rows as the driver allows, and counts the bytes that stay pageable."""

    def __init__(self, backend: Backend, *, has_headroom: bool) -> None:
        self._backend = backend
        self._has_headroom = has_headroom
        self.total_bytes = 0
        self.pageable_bytes = 0

    def pin_rows(self, rows: Array) -> bool:
        """Pins `rows[row, byte]`, from the first row on. Returns whether one piece took them all.

        CUDA refuses a copy that spans two pieces, so each later copy must stay within one row. For
        the same reason, a kernel can address the rows as one array only if they are one piece.
        """
        num_rows = len(rows)
        piece_rows = num_rows if self._has_headroom else 0
        pinned_rows = 0
        while piece_rows and pinned_rows < num_rows:
            piece = rows[pinned_rows : pinned_rows + piece_rows]
            if self._backend.pin(piece.reshape(-1)):
                pinned_rows += len(piece)
            else:
                piece_rows = len(piece) // 2

        self.total_bytes += rows.nbytes
        self.pageable_bytes += rows[pinned_rows:].nbytes
        return piece_rows == num_rows


@contextmanager
def pinning(backend: Backend, contents: str, reporter: Reporter) -> Iterator[Pinner]:
    """Yields a pinner. At the end it warns if some of the `contents` stayed pageable."""
    headroom = host_array(HEADROOM_BYTES)
    pinner = Pinner(backend, has_headroom=backend.pin(headroom))
    try:
        yield pinner
    finally:
        backend.unpin(headroom)
    if pinner.pageable_bytes:
        reporter.warn(
            f"The driver refused to pin {format_size(pinner.pageable_bytes)} of the "
            f"{format_size(pinner.total_bytes)} of {contents} in RAM. "
            "That part crosses PCIe more slowly."
        )

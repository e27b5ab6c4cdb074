"""Fills a large file at the disk's speed, from several threads and past the page cache."""

import errno
import mmap
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import local

import numpy as np

from ntx_gds.sizes import MIB, round_up
from tools.synthetic.blocks import Bytes

_CHUNK_BYTES = 16 * MIB
_PAGE_BYTES = 4096
_THREADS = 8


@dataclass(frozen=True)
class Span:
    """A range of the file, which repeats `source` from its byte `phase` on."""

    offset: int
    nbytes: int
    source: Bytes
    phase: int = 0

    def copy_into(self, chunk: Bytes, chunk_offset: int) -> None:
        at = max(self.offset, chunk_offset)
        end = min(self.offset + self.nbytes, chunk_offset + len(chunk))
        while at < end:
            piece = self.source[(self.phase + at - self.offset) % len(self.source) :][: end - at]
            chunk[at - chunk_offset :][: len(piece)] = piece
            at += len(piece)


def fill(path: Path, spans: Sequence[Span]) -> None:
    """Overwrites the whole file, keeping its size. Bytes outside every span become zero."""
    try:
        _fill(path, spans, os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:  # how a file system without O_DIRECT refuses it
            raise
        _fill(path, spans, 0)


def _fill(path: Path, spans: Sequence[Span], flags: int) -> None:
    size = path.stat().st_size
    padded = round_up(size, _PAGE_BYTES)
    descriptor = os.open(path, os.O_WRONLY | flags)
    try:
        os.posix_fallocate(descriptor, 0, padded)  # writes that extend a file take turns
        _write_chunks(descriptor, padded, spans)
        os.ftruncate(descriptor, size)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_chunks(descriptor: int, size: int, spans: Sequence[Span]) -> None:
    own = local()

    def allocate() -> None:
        own.buffer = np.frombuffer(
            mmap.mmap(-1, _CHUNK_BYTES, mmap.MAP_PRIVATE), np.uint8
        )  # page-aligned

    def write(offset: int) -> None:
        chunk = own.buffer[: size - offset]
        chunk.fill(0)
        for span in spans:
            span.copy_into(chunk, offset)
        done = 0
        while done < len(chunk):
            done += os.pwrite(descriptor, chunk[done:], offset + done)

    with ThreadPoolExecutor(_THREADS, initializer=allocate) as pool:
        list(pool.map(write, range(0, size, _CHUNK_BYTES)))

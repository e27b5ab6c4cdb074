"""Measures the fastest rate at which a model's file can be read with O_DIRECT.

It makes bare reads, so that the ceiling does not depend on the reader that is judged by it.
"""

import os
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from ntx_gds.arrays import Array
from ntx_gds.io.host_memory import host_array, touch
from ntx_gds.sizes import GIB, MIB, round_up

# Each pair is the number of reads in flight, and the size of one.
_SETTINGS = ((8, 16 * MIB), (16, 4 * MIB), (32, MIB), (8, 2 * MIB))
_SECONDS_PER_SETTING = 0.45
_EXTENT_BYTES = 16 * MIB  # Every size of read divides this.
# A file in RAM is read as fast as it is copied, so the copies must not fit in the CPU's caches.
_BUFFER_BYTES = GIB


class DriveRate(NamedTuple):
    """Holds the rate that `depth` reads in flight reach."""

    depth: int
    read_bytes: int
    gb_s: float


def measure_drive(model: Path, cpus: Sequence[int]) -> list[DriveRate]:
    """Returns the rate of each setting, on those CPUs. It blocks for about two seconds.

    The reads are spread over the whole file. Unless that is tiny, no byte is read twice, since a
    cache below the file system would then serve it.
    """
    size = model.stat().st_size
    extents = list(range(0, size, _EXTENT_BYTES))
    random.Random(0).shuffle(extents)
    buffer = host_array(min(_BUFFER_BYTES, round_up(size, _EXTENT_BYTES)))
    touch(buffer)

    rates = []
    descriptor = os.open(model, os.O_RDONLY | os.O_DIRECT)
    try:
        for index, (depth, read_bytes) in enumerate(_SETTINGS):
            own_extents = extents[index :: len(_SETTINGS)] or extents
            offsets = [
                offset
                for extent in own_extents
                for offset in range(extent, min(extent + _EXTENT_BYTES, size), read_bytes)
            ]
            targets = list(buffer.reshape(-1, read_bytes))
            reads = zip(offsets, cycle(targets))
            rates.append(DriveRate(depth, read_bytes, _read_gb_s(descriptor, reads, depth, cpus)))
    finally:
        os.close(descriptor)
    return rates


def _read_gb_s(
    descriptor: int, reads: Iterator[tuple[int, Array]], depth: int, cpus: Sequence[int]
) -> float:
    """Has `depth` threads take from `reads` until the time is up. The last reads count in full."""
    started = time.perf_counter()

    def read_until_deadline() -> int:
        os.sched_setaffinity(0, cpus)
        nbytes = 0
        for offset, target in reads:
            nbytes += os.preadv(descriptor, [target.data], offset)
            if time.perf_counter() > started + _SECONDS_PER_SETTING:
                break
        return nbytes

    with ThreadPoolExecutor(depth) as threads:
        futures = [threads.submit(read_until_deadline) for _ in range(depth)]
        total_bytes = sum(future.result() for future in futures)
        return total_bytes / (time.perf_counter() - started) / 1e9

"""Short measurements of the links that weights cross."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import cycle, takewhile
from pathlib import Path
from timeit import repeat
from typing import TypeVar

from ntx_gds.backend.base import Backend
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.mirrored_reader import Copy, open_mirrored
from ntx_gds.io.reader import HostReader, IOChoice, IOPath, Reader
from ntx_gds.report import Reporter
from ntx_gds.sizes import MIB

Memory = TypeVar("Memory")
_BUFFERS, BUFFER_BYTES = 2, 128 * MIB


def ram_gb_s(backend: Backend, *, kernels: bool = True) -> float:
    """Pinned RAM to the device, the faster way. Without `kernels`, it needs no compiler."""
    with backend.scope():
        source, out = host_array(BUFFER_BYTES), backend.alloc(BUFFER_BYTES)
        source.fill(1)
        backend.pin(source)
        upload = (backend.faster_upload(source, out) if kernels else None) or backend.copy.upload

        def copy() -> None:
            upload(source, out)
            backend.copy.sync()

        return BUFFER_BYTES / min(repeat(copy, number=1, repeat=5)) / 1e9


def disk_to_device_gb_s(
    backend: Backend,
    files: Mapping[Path, int],
    io: IOChoice,
    seconds: float,
    mirrors: Sequence[Copy] = (),
) -> tuple[float, IOPath]:
    with backend.scope() as cleanup:
        buffers = [backend.alloc(BUFFER_BYTES) for _ in range(_BUFFERS)]
        reader = open_mirrored(
            lambda each: backend.open_reader(each, io), files, mirrors, Reporter()
        )
        cleanup.callback(reader.close)
        for buffer in buffers:
            reader.register(buffer)
        return _read_gb_s(reader, files, buffers, seconds), reader.path


def disk_to_host_gb_s(files: Mapping[Path, int], seconds: float) -> float:
    """The drive's own rate, with no device involved."""
    with closing(HostReader(files, "direct", Reporter())) as reader:
        return _read_gb_s(
            reader, files, [host_array(BUFFER_BYTES) for _ in range(_BUFFERS)], seconds
        )


def _read_gb_s(
    reader: Reader[Memory], files: Mapping[Path, int], buffers: list[Memory], seconds: float
) -> float:
    """Reads the largest file for about `seconds`, or once. The bytes are not used, so buffers are shared freely."""
    path = max(files, key=files.__getitem__)
    size = files[path]
    warm_up = [
        (path, 0, min(BUFFER_BYTES, size), buffer) for buffer in buffers
    ]  # threads start, pages fault in
    sum(reader.read_all(warm_up))
    offsets = range(BUFFER_BYTES if size > 2 * BUFFER_BYTES else 0, size, BUFFER_BYTES)
    started = time.perf_counter()
    in_time = takewhile(
        lambda offset: offset == offsets[0] or time.perf_counter() < started + seconds, offsets
    )
    ranges = (
        (path, at, min(BUFFER_BYTES, size - at), buffer)
        for at, buffer in zip(in_time, cycle(buffers))
    )
    return sum(reader.read_all(ranges, 2 * BUFFER_BYTES)) / (time.perf_counter() - started) / 1e9

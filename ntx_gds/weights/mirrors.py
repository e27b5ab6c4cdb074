"""Finds the copies that --mirror names, checks every byte of them once, and times their drives."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from ntx_gds.backend.links import BUFFER_BYTES, disk_to_host_gb_s
from ntx_gds.errors import NtxError
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.mirrored_reader import Copy
from ntx_gds.io.reader import HostReader
from ntx_gds.modelfile.gguf_file import GGUFFile, open_gguf
from ntx_gds.paths import cache_dir
from ntx_gds.report import Reporter

MAX_MIRRORS = 16
_PROBE_S = 0.3


def open_mirrors(file: GGUFFile, paths: Sequence[Path]) -> list[GGUFFile]:
    """Compares only sizes. A folder may hold other models too, if the copy has the original's name."""
    if len(paths) > MAX_MIRRORS:
        raise NtxError(
            f"--mirror was given {len(paths)} times. Name at most {MAX_MIRRORS} copies, one for each drive."
        )
    mirrors: list[GGUFFile] = []
    for path in paths:
        try:
            mirror = open_gguf(path / file.path.name if (path / file.path.name).is_file() else path)
        except NtxError as error:
            raise NtxError(f"--mirror {path} must be a copy of the model. {error}") from None
        if list(mirror.shards.values()) != list(file.shards.values()):
            raise _differs(mirror.path, file.path, "in size")
        if any(mirror.path.samefile(other.path) for other in (file, *mirrors)):
            raise NtxError(
                f"--mirror {path} is a file that is already in use. Name a copy on another drive."
            )
        mirrors.append(mirror)
    return mirrors


def checked_copies(file: GGUFFile, mirrors: Sequence[GGUFFile], reporter: Reporter) -> list[Copy]:
    """The original and its mirrors, or nothing if there are none. A match is remembered until either file changes."""
    for mirror in mirrors:
        proof = cache_dir() / "mirrors" / f"{file.identity()}-{mirror.identity()}"
        if not proof.exists():
            with reporter.progress(
                f"Checking {mirror.path}", sum(file.shards.values()), in_bytes=True
            ) as advance:
                for pair in zip(file.shards, mirror.shards, strict=True):
                    _compare(dict.fromkeys(pair, file.shards[pair[0]]), advance)
            with suppress(OSError):
                proof.parent.mkdir(parents=True, exist_ok=True)
                proof.touch()
    return [
        Copy(
            dict(zip(file.shards, each.shards, strict=True)),
            disk_to_host_gb_s(each.shards, _PROBE_S),
        )
        for each in ([file, *mirrors] if mirrors else [])
    ]


def _compare(pair: Mapping[Path, int], advance: Callable[[float], None]) -> None:
    (original, size), (mirror, _) = pair.items()
    buffers = {path: host_array(BUFFER_BYTES) for path in pair}
    with closing(HostReader(pair, "direct", Reporter())) as reader:
        for offset in range(0, size, BUFFER_BYTES):
            nbytes = min(BUFFER_BYTES, size - offset)
            sum(reader.read_all((path, offset, nbytes, buffer) for path, buffer in buffers.items()))
            if (unequal := np.not_equal(*(buffer[:nbytes] for buffer in buffers.values()))).any():
                raise _differs(mirror, original, f"at byte {offset + int(unequal.argmax()):,}")
            advance(nbytes)


def _differs(mirror: Path, original: Path, where: str) -> NtxError:
    return NtxError(
        f"The mirror {mirror} differs from {original} {where}. Copy the model again, or drop that --mirror."
    )

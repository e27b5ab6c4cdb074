"""Mirrors are copies of the model on other drives, which --mirror names.

This module opens them, compares every byte of them once, and times their drives.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from ntx_gds.backend.links import BUFFER_BYTES, disk_to_host_gb_s
from ntx_gds.errors import NtxError
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.mirrored_reader import MirrorCopy
from ntx_gds.io.reader import HostReader
from ntx_gds.modelfile.gguf_file import GGUFFile, open_gguf
from ntx_gds.paths import cache_dir
from ntx_gds.report import Reporter

MAX_MIRRORS = 16
_SPEED_TEST_S = 0.3


def open_mirrors(file: GGUFFile, paths: Sequence[Path]) -> list[GGUFFile]:
    """Opens each mirror of `file`, and compares only the sizes of its shards."""
    if len(paths) > MAX_MIRRORS:
        raise NtxError(
            f"--mirror was given {len(paths)} times. "
            f"Name at most {MAX_MIRRORS} copies, one for each drive."
        )
    mirrors: list[GGUFFile] = []
    for path in paths:
        mirror = _open_mirror(file, path)
        if list(mirror.shards.values()) != list(file.shards.values()):
            raise _mismatch_error(mirror.path, file.path, "in size")
        files_in_use = [file, *mirrors]
        if any(mirror.path.samefile(other.path) for other in files_in_use):
            raise NtxError(
                f"--mirror {path} is a file that is already in use. Name a copy on another drive."
            )
        mirrors.append(mirror)
    return mirrors


def checked_copies(
    file: GGUFFile, mirrors: Sequence[GGUFFile], reporter: Reporter
) -> list[MirrorCopy]:
    """Verifies the mirrors, and times every drive. Blocks.

    Returns the original and then its mirrors, or nothing if there is no mirror.
    """
    if not mirrors:
        return []
    for mirror in mirrors:
        _verify_once(file, mirror, reporter)

    copies = []
    for source in [file, *mirrors]:
        path_by_original = dict(zip(file.shards, source.shards, strict=True))
        gb_s = disk_to_host_gb_s(source.shards, _SPEED_TEST_S)
        copies.append(MirrorCopy(path_by_original, gb_s))
    return copies


def _open_mirror(file: GGUFFile, path: Path) -> GGUFFile:
    """Opens a file or a folder. A folder may hold other models, if the copy has kept its name."""
    same_name = path / file.path.name
    try:
        return open_gguf(same_name if same_name.is_file() else path)
    except NtxError as error:
        raise NtxError(f"--mirror {path} must be a copy of the model. {error}") from None


def _verify_once(file: GGUFFile, mirror: GGUFFile, reporter: Reporter) -> None:
    """Compares every byte. A marker file remembers a match until either file changes."""
    marker = cache_dir() / "mirrors" / f"{file.identity()}-{mirror.identity()}"
    if marker.exists():
        return
    total_bytes = sum(file.shards.values())
    with reporter.progress(f"Checking {mirror.path}", total_bytes, in_bytes=True) as advance:
        for shard, mirror_shard in zip(file.shards, mirror.shards, strict=True):
            _compare_shards(shard, mirror_shard, file.shards[shard], advance)
    with suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _compare_shards(
    original: Path, mirror: Path, size: int, advance: Callable[[float], None]
) -> None:
    """Raises an error that names the first byte in which the two differ, if any does."""
    original_buffer = host_array(BUFFER_BYTES)
    mirror_buffer = host_array(BUFFER_BYTES)
    file_sizes = {original: size, mirror: size}
    with closing(HostReader(file_sizes, "direct", Reporter())) as reader:
        for offset in range(0, size, BUFFER_BYTES):
            nbytes = min(BUFFER_BYTES, size - offset)
            reads = [
                (original, offset, nbytes, original_buffer),
                (mirror, offset, nbytes, mirror_buffer),
            ]
            for _ in reader.read_all(reads):
                pass  # The reads run as the iterator is consumed.
            differs = np.not_equal(original_buffer[:nbytes], mirror_buffer[:nbytes])
            if differs.any():
                first_difference = offset + int(differs.argmax())
                raise _mismatch_error(mirror, original, f"at byte {first_difference:,}")
            advance(nbytes)


def _mismatch_error(mirror: Path, original: Path, where: str) -> NtxError:
    return NtxError(
        f"The mirror {mirror} differs from {original} {where}. "
        "Copy the model again, or drop that --mirror."
    )

"""Writes a file under a temporary name and renames it, so that nobody sees half of it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(
    path: Path,
    *,
    mode: int = 0o666,
    fsync: bool = False,
    partial: Path | None = None,
) -> Iterator[BinaryIO]:
    """Yields a new, empty file that replaces `path` when the block ends.

    If anything fails, the new file is removed and `path` stays as it was. The folder must exist.
    A symbolic link at `path` is replaced; resolve the path first to write through the link.

    The block may also open the file by its `name`, as threads that fill a large file do. It must
    close what it opens.

    Args:
        mode: The new file's permissions, which the umask narrows. The old file's are not kept.
        fsync: Waits for the data to reach the disk before the rename. Without that, a power cut
            can leave the final name on a file with holes. The folder is not synced.
        partial: The temporary path, which must be free and on the same filesystem. The default
            is `<path>.<random>.partial`. Only a killed process leaves it behind.
    """
    if partial is None:
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")

    def open_with_mode(name: str, flags: int) -> int:
        return os.open(name, flags, mode)

    with open(partial, "xb", opener=open_with_mode) as file:
        try:
            yield file
            file.flush()
            if fsync:
                os.fsync(file.fileno())
            # A network filesystem may report a failed write only when the file is closed.
            file.close()
            os.replace(partial, path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise


def sync_folder(folder: Path) -> None:
    """Waits until the names in a folder are on the disk."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Refuses a long download or conversion at once if it cannot fit."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ntx_gds.errors import NtxError
from ntx_gds.sizes import format_size


def require_space(needs: Sequence[tuple[Path, int]]) -> None:
    """Each need is a path, which may not exist yet, and its bytes. Needs on one file system add up."""
    totals: Counter[int] = Counter()
    for path, nbytes in needs:
        existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        device, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        totals[device] += nbytes
        if totals[device] > free:
            raise NtxError(
                f"The model needs {format_size(totals[device])} on the disk that holds {path}, but only "
                f"{format_size(free)} is free. Make room, or move the caches with XDG_CACHE_HOME and HF_HOME."
            )

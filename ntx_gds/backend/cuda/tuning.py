"""Remembers which of several ways was quickest on this GPU. The ways round differently, so the answer must last."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path


class Choices:
    """A symbolic link for each key, whose target is the choice: it is made atomically, and the first one stays."""

    def __init__(self, folder: Path, device: str) -> None:
        self._folder, self._device = folder, device
        self._known: dict[str, int] = {}

    def get(self, key: str, count: int, measure: Callable[[], int]) -> int:
        """With no writable cache it is always the last way, so that runs still agree."""
        if key not in self._known:
            link = self._folder / hashlib.sha256(f"{self._device} {key}".encode()).hexdigest()[:32]
            with contextlib.suppress(OSError):
                if not link.is_symlink():
                    self._folder.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(str(measure()))
            stored = os.readlink(link) if link.is_symlink() else ""
            self._known[key] = int(stored) if stored in map(str, range(count)) else count - 1
        return self._known[key]

"""Remembers on disk which implementation of an op was the fastest on this GPU.

Implementations round differently, so a choice must last for runs to give the same logits.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path


class TuningCache:
    """Keeps a symbolic link for each key, whose target is the index of the chosen candidate.

    A link is made atomically, and if two processes race, the first one's link stays.
    """

    def __init__(self, folder: Path, device: str) -> None:
        self._folder = folder
        self._device = device
        self._choices: dict[str, int] = {}

    def get(self, key: str, num_candidates: int, measure: Callable[[], int]) -> int:
        """Returns the stored choice, and first stores what `measure` returns if there is none.

        If the cache cannot be written, the last candidate is chosen, so that runs still agree.
        """
        if key not in self._choices:
            self._choices[key] = self._read_or_measure(key, num_candidates, measure)
        return self._choices[key]

    def _read_or_measure(self, key: str, num_candidates: int, measure: Callable[[], int]) -> int:
        digest = hashlib.sha256(f"{self._device} {key}".encode()).hexdigest()
        link = self._folder / digest[:32]
        with contextlib.suppress(OSError):
            if not link.is_symlink():
                self._folder.mkdir(parents=True, exist_ok=True)
                link.symlink_to(str(measure()))

        stored = os.readlink(link) if link.is_symlink() else ""
        valid = [str(index) for index in range(num_candidates)]
        return int(stored) if stored in valid else num_candidates - 1

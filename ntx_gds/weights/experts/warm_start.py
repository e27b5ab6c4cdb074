"""Saves the experts' use counts during a run, and reads them at the start of the next.

The counts only choose which experts start in the cache. So any doubt about the file means a cold
start, and never an error.
"""

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.atomic_write import atomic_write
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.modelfile.identity import version_1_key
from ntx_gds.paths import cache_dir
from ntx_gds.sizes import MIB
from ntx_gds.weights.experts.layer import ExpertStack

SAVE_INTERVAL_S = 20.0
_VERSION = 2
_MAX_FILE_BYTES = 64 * MIB
_SAVED_DECIMALS = 4
_BAD_FILE_ERRORS = (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError)


class CountSaver:
    """Saves the counts now and then on a thread, so that a kill loses only the latest uses."""

    def __init__(
        self, file: GGUFFile, stacks: Sequence[ExpertStack], get_counts: Callable[[], Array]
    ) -> None:
        self._file = file
        self._stacks = stacks
        self._get_counts = get_counts
        self._saved = get_counts()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="save-counts", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stop.wait(SAVE_INTERVAL_S):
            counts = self._get_counts()
            if not np.allclose(counts, self._saved):  # An idle server writes nothing.
                with suppress(NtxError):  # The model's file may have changed.
                    save_counts(self._file, self._stacks, counts)
                self._saved = counts


def read_counts(file: GGUFFile, stacks: Sequence[ExpertStack]) -> Array | None:
    """Returns the saved counts as [layer, expert], or None if there are no valid ones."""
    counts = _read_file(file.identity(), _VERSION, stacks)
    if counts is None:
        # Version 1 differs only in its key. If that is another model's too, the start is slower.
        counts = _read_file(version_1_key(file.identity_shards.values()), 1, stacks)
    return counts


def _read_file(key: str, version: int, stacks: Sequence[ExpertStack]) -> Array | None:
    try:
        with _counts_path(key, version).open() as counts_file:
            saved = json.loads(counts_file.read(_MAX_FILE_BYTES))
        # An MTP layer comes last, and has no counts if the run that saved them left it out.
        by_layer = {stacks[-1].name: [0] * stacks[-1].n_expert} | saved["counts"]
        counts = np.array([by_layer[stack.name] for stack in stacks], np.float64)
        is_same_model = saved["model"] == key
    except _BAD_FILE_ERRORS:
        return None
    if not is_same_model or counts.shape != (len(stacks), stacks[0].n_expert):
        return None
    if not np.isfinite(counts).all() or (counts < 0).any():
        return None
    return counts


def save_counts(file: GGUFFile, stacks: Sequence[ExpertStack], counts: Array) -> None:
    """Saves counts[layer, expert] in the cache folder. It ignores a failure to write."""
    rows = counts.round(_SAVED_DECIMALS).tolist()
    by_layer = {stack.name: row for stack, row in zip(stacks, rows, strict=True)}
    with suppress(OSError):
        path = _counts_path(file.identity(), _VERSION)
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"model": file.identity(), "counts": by_layer})
        with atomic_write(path) as counts_file:
            counts_file.write(text.encode())


def _counts_path(key: str, version: int) -> Path:
    return cache_dir() / "experts" / f"{key}.v{version}.json"

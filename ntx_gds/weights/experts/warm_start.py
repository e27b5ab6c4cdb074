"""Use counts from the last run. They only choose which experts start cached, so any doubt means a cold start."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.paths import cache_dir
from ntx_gds.weights.experts.layer import ExpertStack

_VERSION = 1
_MAX_BYTES = 64 << 20


def read_counts(file: GGUFFile, stacks: Sequence[ExpertStack]) -> Array | None:
    """[layer, expert]"""
    with (
        suppress(OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError),
        _path(file).open() as text,
    ):
        saved = json.loads(text.read(_MAX_BYTES))
        counts = np.array([saved["counts"][stack.name] for stack in stacks], np.float64)
        fits = saved["model"] == file.identity() and counts.shape == (
            len(stacks),
            stacks[0].experts,
        )
        if fits and np.isfinite(counts).all() and (counts >= 0).all():
            return counts
    return None


def save_counts(file: GGUFFile, stacks: Sequence[ExpertStack], counts: Array) -> None:
    by_layer = {
        stack.name: row for stack, row in zip(stacks, counts.round(4).tolist(), strict=True)
    }
    with suppress(OSError):
        (path := _path(file)).parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_text(json.dumps({"model": file.identity(), "counts": by_layer}))
        partial.replace(path)


def _path(file: GGUFFile) -> Path:
    return cache_dir() / "experts" / f"{file.identity()}.v{_VERSION}.json"

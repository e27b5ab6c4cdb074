"""The lossy mode that drops layers which barely turn the residual stream."""

import contextlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.paths import cache_dir
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner

_VERSION = 1  # of the sample, the method and the cached list
SAMPLE_TOKENS = 256
SAMPLE = (
    "The ferry left at seven, an hour before the fog lifted, and nobody on deck could see the far shore. "
    "Rivers carry silt from the hills to the sea; over centuries it builds deltas, where rice grows well.\n"
    "Question: A train covers 180 km in 2.5 hours. What is its mean speed?\nAnswer: 180 / 2.5 = 72 km an hour.\n"
    "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]\n"
    "Could you tell me how to keep bread fresh? Wrap it in cloth, and store it somewhere cool and dry."
)


def layers_to_skip(similarities: Sequence[float], threshold: float) -> frozenset[int]:
    """The first and last quarters always stay."""
    edge = max(1, len(similarities) // 4)
    return frozenset(
        layer for layer in range(edge, len(similarities) - edge) if similarities[layer] > threshold
    )


def measure_similarities(
    runner: ModelRunner, tokens: Sequence[int], reporter: Reporter
) -> list[float]:
    """By layer, the mean cosine between a token's input and output. The first layer counts as 0."""
    batch, before, similarities = Batch(), list[Array](), [0.0]
    batch.append(runner.pages, CachedSequence(), tokens)
    with reporter.progress("Comparing layers", runner.model.layers) as advance:

        def compare(amount: float) -> None:
            x = runner.residual(len(tokens))[1:].astype(
                np.float64
            )  # the first token's values are unlike any other's
            x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-30)
            if before:
                similarities.append(float((before.pop() * x).sum(1).mean()))
            before.append(x)
            advance(amount)

        runner.forward(batch, compare)
    return similarities


def cached_similarities(
    file: GGUFFile, layers: int, measure: Callable[[], list[float]]
) -> list[float]:
    """Measured once for each file, so that later runs never read the layers that they drop."""
    path = _cache_path(file)
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        if len(stored := [float(value) for value in json.loads(path.read_text())]) == layers:
            return stored
    similarities = measure()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(similarities))
    return similarities


def _cache_path(file: GGUFFile) -> Path:
    return cache_dir() / "layers" / f"{file.identity()}.v{_VERSION}.json"

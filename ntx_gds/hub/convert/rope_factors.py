"""Llama 3's rope scaling, in the form that a GGUF stores: the tensor `rope_freqs.weight`."""

import numpy as np
from numpy.typing import NDArray


def llama3_rope_factors(
    head_dim: int,
    base: float,
    factor: float,
    low: float = 1.0,
    high: float = 4.0,
    original_context: int = 8192,
) -> NDArray[np.float32]:
    """What to divide each pair's frequency by.

    A pair that turns more than `high` times within the original context keeps its frequency, one that turns fewer
    than `low` times is slowed by `factor`, and those between get a blend of both frequencies.
    """
    turns = original_context * base ** (-np.arange(0, head_dim, 2) / head_dim) / (2 * np.pi)
    kept = np.interp(turns, [low, high], [0.0, 1.0])
    return (1 / (kept + (1 - kept) / factor)).astype(np.float32)

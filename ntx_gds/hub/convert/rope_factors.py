"""Computes Llama 3's RoPE scaling in the form that a GGUF stores, `rope_freqs.weight`."""

import numpy as np
from numpy.typing import NDArray


def llama3_rope_factors(
    head_dim: int,
    base: float,
    factor: float,
    low_freq_factor: float = 1.0,
    high_freq_factor: float = 4.0,
    original_context: int = 8192,
) -> NDArray[np.float32]:
    """Returns the divisor of each rotary pair's frequency, with shape (head_dim / 2,).

    A pair that turns more than `high_freq_factor` times within the original context keeps its
    frequency. One that turns fewer than `low_freq_factor` times is slowed by `factor`. Those in
    between get a blend of both frequencies.
    """
    inv_freq = base ** (-np.arange(0, head_dim, 2) / head_dim)
    turns = original_context * inv_freq / (2 * np.pi)
    unscaled_share = np.interp(turns, [low_freq_factor, high_freq_factor], [0.0, 1.0])
    frequency_scale = unscaled_share + (1 - unscaled_share) / factor
    return (1 / frequency_scale).astype(np.float32)

"""Random routers that favour some experts, as trained ones do."""

from functools import cache
from statistics import NormalDist

import numpy as np

from ntx_gds.arrays import Array

TOP_QUARTER_SHARE = 0.75  # of all picks


def skewed_router(experts: int, used: int, n_embd: int, rng: np.random.Generator) -> Array:
    """A router has no bias, so an expert is favoured by a longer row: its logit is more often among the largest."""
    lengths = rng.permutation(_row_lengths(experts, used))
    return np.asarray(
        rng.standard_normal((experts, n_embd)) * lengths[:, None] * n_embd**-0.5, np.float32
    )


def top_quarter_share(picks: Array, experts: int) -> float:
    """The share of one layer's picks that goes to the most used quarter of its experts."""
    counts = np.sort(np.bincount(picks.ravel(), minlength=experts))
    return float(counts[-max(1, experts // 4) :].sum() / counts.sum())


@cache
def _row_lengths(experts: int, used: int) -> Array:
    """Log-normal, with the spread that gives the share, found by bisection on random tokens."""
    ranks = np.array([NormalDist().inv_cdf((expert + 0.5) / experts) for expert in range(experts)])
    tokens, low, high = np.random.default_rng(0).standard_normal((4096, experts)), 0.0, 2.0
    for _ in range(12):
        lengths: Array = np.exp((spread := (low + high) / 2) * ranks)
        share = top_quarter_share(np.argpartition(tokens * lengths, -used)[:, -used:], experts)
        low, high = (spread, high) if share < TOP_QUARTER_SHARE else (low, spread)
    return lengths / float(lengths.max())

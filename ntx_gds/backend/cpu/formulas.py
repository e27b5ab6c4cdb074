"""Holds the formulas that several families of NumPy ops share. Each takes and returns arrays."""

import numpy as np

from ntx_gds.arrays import Array


def sigmoid(x: Array) -> Array:
    y: Array = 1 / (1 + np.exp(-x))
    return y


def rms(x: Array, eps: float) -> Array:
    """Returns what an RMS norm divides by. The last axis stays, with a size of 1."""
    mean_square = np.square(x).mean(-1, keepdims=True)
    root: Array = np.sqrt(mean_square + np.float32(eps))
    return root


def layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    centered = x - x.mean(-1, keepdims=True)
    normed: Array = centered / rms(centered, eps) * weight + bias
    return normed


def rotate(heads: Array, cos_sin: Array, *, neox: bool, start: int = 0) -> Array:
    """Returns `heads`, [row, head, value], with RoPE applied from the value `start` on.

    `cos_sin` is [row, pair, 2]. With `neox`, the two halves of the rotated values are paired, and
    otherwise neighbours.
    """
    num_pairs = cos_sin.shape[1]
    stop = start + 2 * num_pairs
    if neox:
        first = slice(start, start + num_pairs)
        second = slice(start + num_pairs, stop)
    else:
        first = slice(start, stop, 2)
        second = slice(start + 1, stop, 2)

    cos = cos_sin[:, None, :, 0]
    sin = cos_sin[:, None, :, 1]
    rotated = heads.copy()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., first] * sin + heads[..., second] * cos
    return rotated


def attend(scores: Array, values: Array, sinks: Array | None) -> Array:
    """Returns softmax(scores) @ values. A sink is one more score, whose value is zero."""
    sink = np.float32(-np.inf) if sinks is None else sinks
    row_max = np.maximum(scores.max(-1, keepdims=True), sink)
    probs = np.exp(scores - row_max)
    row_sum = probs.sum(-1, keepdims=True) + np.exp(sink - row_max)
    result: Array = probs @ values / row_sum
    return result

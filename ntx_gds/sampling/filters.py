"""A filter drops some of the candidates for the next token, as its namesake in llama.cpp does.

Each takes the candidates' token ids and finite scores, in any order, and returns the indices of
those that it keeps. It keeps at least one.
"""

import math
from collections.abc import Callable

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.sampling.sampler_config import SamplerConfig

_PARTITION_RATIO = 16  # Selecting beats a full sort when it keeps less than one score in so many.
_NUCLEUS_GUESSES = (256, 4096)


def top_k_indices(tokens: Array, scores: Array, k: int) -> Array:
    """Returns the indices of the `k` highest scores in falling order, or of all if `k` is 0.

    Among equal scores, the lower token id comes first.
    """
    if 0 < k < len(scores) // _PARTITION_RATIO:
        kth_score = np.partition(scores, -k)[-k]
        indices = np.flatnonzero(scores >= kth_score)
        order = np.lexsort((tokens[indices], -scores[indices]))
        return indices[order[:k]]
    order = np.lexsort((tokens, -scores))
    return order[:k] if k else order


def log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max()
    logprobs: Array = shifted - np.log(np.exp(shifted).sum())
    return logprobs


def _top_k(config: SamplerConfig, tokens: Array, scores: Array) -> Array:
    return top_k_indices(tokens, scores, config.top_k)


def _greedy(config: SamplerConfig, tokens: Array, scores: Array) -> Array:
    return top_k_indices(tokens, scores, 1)


def _top_p(config: SamplerConfig, tokens: Array, scores: Array) -> Array:
    """Keeps the likeliest tokens, until their probabilities add up to `top_p`."""
    probs = np.exp(log_softmax(scores))
    # The nucleus is seldom large, so the whole vocabulary is sorted only as a last resort.
    for k in (*_NUCLEUS_GUESSES, 0):
        order = top_k_indices(tokens, scores, k)
        count = int(np.searchsorted(probs[order].cumsum(), config.top_p)) + 1
        count = max(count, config.min_keep)
        if count <= len(order):
            break
    return order[:count]


def _min_p(config: SamplerConfig, tokens: Array, scores: Array) -> Array:
    """Keeps the tokens that have at least `min_p` times the probability of the likeliest."""
    kept = np.flatnonzero(scores >= scores.max() + math.log(config.min_p))
    if len(kept) < config.min_keep:
        return top_k_indices(tokens, scores, config.min_keep)
    return kept


def _top_n_sigma(config: SamplerConfig, tokens: Array, scores: Array) -> Array:
    """Keeps the scores that are within so many standard deviations of the highest."""
    max_distance = config.top_n_sigma * float(scores.std())
    return np.flatnonzero(scores >= scores.max() - max_distance)


def _typical_p(config: SamplerConfig, tokens: Array, scores: Array) -> Array:
    """Keeps the tokens whose surprise is nearest the entropy, until they exceed `typical_p`."""
    logprobs = log_softmax(scores)
    probs = np.exp(logprobs)
    entropy = -(probs * logprobs).sum()
    order = np.lexsort((tokens, np.abs(logprobs + entropy)))
    count = int(np.searchsorted(probs[order].cumsum(), config.typical_p, side="right")) + 1
    return order[: max(count, config.min_keep)]


def _exclude_top_choices(config: SamplerConfig, tokens: Array, scores: Array) -> Array:
    """Drops all but the least likely of the tokens that reach `xtc_threshold`. This is XTC."""
    probs = np.exp(log_softmax(scores))
    num_dropped = int(np.count_nonzero(probs >= config.xtc_threshold)) - 1
    is_kept = np.ones(len(scores), bool)
    if 0 < num_dropped <= len(scores) - config.min_keep:
        is_kept[top_k_indices(tokens, scores, num_dropped)] = False
    return np.flatnonzero(is_kept)


FILTERS: dict[str, Callable[[SamplerConfig, Array, Array], Array]] = {
    "top_n_sigma": _top_n_sigma,
    "top_k": _top_k,
    "typ_p": _typical_p,
    "top_p": _top_p,
    "min_p": _min_p,
    "xtc": _exclude_top_choices,
    "temperature": _greedy,  # Only a temperature of 0 is a filter.
}

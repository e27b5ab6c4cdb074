"""Sampling's randomness is a hash of the seed, the position in the text and the token.

There is no generator with a state. So a seed gives the same text however the logits were batched,
and a drafter can foresee the noise.
"""

import numpy as np

from ntx_gds.arrays import Array

MAX_TEMPERATURE = 1e30  # A higher one could make the noise overflow.

# These are the constants of SplitMix64: its increment, and the shift and factor of each round.
_SPLITMIX_GAMMA = 0x9E3779B97F4A7C15
_SPLITMIX_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)
_SPLITMIX_LAST_SHIFT = np.uint64(31)
_MANTISSA_BITS = 52
_COIN_COUNTER = np.array([(1 << 32) - 1])  # No token has this id.


def noise_key(seed: int | None) -> int:
    """Spreads a seed over 64 bits. Without a seed, the key is random."""
    seed_words = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    return int(seed_words[0])


def noise_offset(key: int, position: int) -> int:
    """Returns SplitMix64's state for token 0. Each position has 2**32 steps to itself."""
    return ((position << 32) * _SPLITMIX_GAMMA + key) % 2**64


def gumbel_noise(temperature: float, tokens: Array, noise_offsets: Array | int) -> Array:
    """Returns Gumbel noise times the temperature, for each token."""
    uniform = _uniform(tokens, noise_offsets)
    noise: Array = -min(temperature, MAX_TEMPERATURE) * np.log(-np.log(uniform))
    return noise


def toss_coin(probability: float, offset: int) -> bool:
    """Tosses the position's coin, which is independent of every token's noise."""
    return bool(_uniform(_COIN_COUNTER, offset)[0] < probability)


def _uniform(counters: Array, noise_offsets: Array | int) -> Array:
    """Returns SplitMix64's number for each counter. It is between 0 and 1, and never either."""
    steps = counters.astype(np.uint64) * np.uint64(_SPLITMIX_GAMMA)
    bits = steps + np.asarray(noise_offsets, np.uint64)
    for shift, factor in _SPLITMIX_ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor
    bits ^= bits >> _SPLITMIX_LAST_SHIFT

    mantissa = bits >> np.uint64(64 - _MANTISSA_BITS)
    uniform: Array = (mantissa + 0.5) / 2.0**_MANTISSA_BITS
    return uniform

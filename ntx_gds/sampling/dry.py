"""DRY ("don't repeat yourself") penalises each token that would make a repetition longer.

A *repeat* is an earlier place in the text that ends with the same tokens as the text does now. The
token after that place loses `multiplier * base ** (length - allowed_length)`. A repeat is counted
only back to the latest sequence breaker.

llama.cpp searches the whole context for each token. Here only the prompt is searched, and each new
token extends or ends the repeats that are known.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.sampling.dry_breakers import SequenceBreakers
from ntx_gds.sampling.penalties import MAX_DRAFT_PATH, TokenHistory
from ntx_gds.sampling.sampler_config import SamplerConfig

_LOG_MAX_FLOAT32 = math.log(np.finfo(np.float32).max)
_RECOUNT_TOKENS = 64  # The bound on penalised tokens is made tight again after so many tokens.
_TOKEN_BITS = 21  # Three token ids fit in an int64.


class _Repeats(NamedTuple):
    ends: Array  # These are the positions of the repeats' last tokens, in rising order.
    lengths: Array


class DryPenalty:
    """Applies DRY for one request, whose tokens may only grow from call to call."""

    depends_on_path = True
    can_raise_scores = False

    def __init__(self, config: SamplerConfig, breakers: SequenceBreakers) -> None:
        self._config = config
        self._breakers = breakers
        self._history = TokenHistory()
        self._repeats = _Repeats(np.empty(0, np.int64), np.empty(0, np.int64))
        self._num_searched = 0  # `_repeats` is for so many of the text's tokens.
        self._max_followers = 0
        self._num_counted = 0  # `_max_followers` is for so many of the text's tokens.

        # As in llama.cpp, the power stops growing where it would overflow a float32.
        self._max_length = config.dry_allowed_length
        if config.dry_base > 1:
            self._max_length += int(_LOG_MAX_FLOAT32 / math.log(config.dry_base))

    def max_penalised(self, token_ids: Sequence[int]) -> int:
        """Returns a bound on the tokens that have a penalty, here or after any draft path.

        Those tokens have all followed the same pair of tokens, unless a shorter repeat counts.
        """
        if not self._num_counted or len(token_ids) - self._num_counted >= _RECOUNT_TOKENS:
            text = self._history.view(token_ids)
            num_leading = min(self._config.dry_allowed_length, 2)
            self._max_followers = _max_followers(text[self._window_start(text) :], num_leading)
            self._num_counted = len(token_ids)
        num_uncounted = len(token_ids) - self._num_counted + MAX_DRAFT_PATH
        return self._max_followers + num_uncounted

    def apply(
        self, tokens: Array, scores: Array, token_ids: Sequence[int], path: Sequence[int]
    ) -> None:
        """Lowers, in place, the scores of the candidates that follow `token_ids` and `path`."""
        text = self._history.view(token_ids, path)
        repeats = self._repeats_of(text, len(token_ids))
        followers, lengths = self._penalised(text, repeats)
        if not len(followers):
            return

        # The table is by token id. -1 stands for a token that has no penalty.
        longest = np.full(max(tokens.max(), followers.max()) + 1, -1, np.int32)
        np.maximum.at(longest, followers, lengths.astype(np.int32))
        indices = np.flatnonzero(longest[tokens] >= 0)
        config = self._config
        exponents = longest[tokens[indices]] - config.dry_allowed_length
        scores[indices] -= config.dry_multiplier * np.float64(config.dry_base) ** exponents

    def _repeats_of(self, text: Array, num_final: int) -> _Repeats:
        """Returns the text's repeats, and remembers those of its first `num_final` tokens."""
        if not self._num_searched:
            self._repeats = _search(text[:num_final])
        else:
            for length in range(self._num_searched + 1, num_final + 1):
                self._repeats = _extend(self._repeats, text[:length])
        self._num_searched = num_final

        repeats = self._repeats
        for length in range(num_final + 1, len(text) + 1):
            repeats = _extend(repeats, text[:length])
        return repeats

    def _penalised(self, text: Array, repeats: _Repeats) -> tuple[Array, Array]:
        """Returns the token after each repeat that is long enough, and that repeat's length."""
        allowed_length = self._config.dry_allowed_length
        start = self._window_start(text)
        if len(text) - start <= allowed_length:
            return text[:0], text[:0]

        lengths = np.minimum(repeats.lengths, repeats.ends + 1 - start)
        longest = min(int(lengths.max(initial=0)), self._max_length)
        lengths = np.minimum(lengths, self._breakers.unbroken_length(text[start:], longest))
        is_long = lengths >= max(allowed_length, 1)
        followers = text[repeats.ends[is_long] + 1]
        lengths = lengths[is_long]
        if allowed_length == 0:  # Every token follows a repeat of no tokens.
            followers = np.concatenate([followers, text[start + 1 :]])
            lengths = np.pad(lengths, (0, len(followers) - len(lengths)))

        is_penalised = ~self._breakers.is_breaker(followers)
        return followers[is_penalised], lengths[is_penalised]

    def _window_start(self, text: Array) -> int:
        last_n = self._config.dry_penalty_last_n
        return 0 if last_n < 0 else max(len(text) - last_n, 0)


def _search(text: Array) -> _Repeats:
    """Finds all of a text's repeats in linear time, with the Z algorithm on the reversed text."""
    ends = np.flatnonzero(text[:-1] == text[-1:])
    backwards = text[::-1].tolist()
    length_at: dict[int, int] = {}  # The key is a repeat's distance from the end of the text.
    # Of the repeats so far, this one reaches furthest back. Inside it, lengths are already known.
    box_start = 0
    box_end = 0
    for distance in (len(text) - 1 - ends[::-1]).tolist():
        length = 0
        if distance < box_end:
            length = min(length_at[distance - box_start], box_end - distance)
        while distance + length < len(text) and backwards[length] == backwards[distance + length]:
            length += 1
        length_at[distance] = length
        if distance + length > box_end:
            box_start = distance
            box_end = distance + length
    return _Repeats(ends, np.array(list(length_at.values()), np.int64)[::-1])


def _extend(before: _Repeats, text: Array) -> _Repeats:
    """Returns a text's repeats, given those that it had before its last token."""
    ends = np.flatnonzero(text[:-1] == text[-1])
    lengths = np.ones(len(ends), np.int64)
    goes_on = text[before.ends + 1] == text[-1]
    lengths[np.searchsorted(ends, before.ends[goes_on] + 1)] += before.lengths[goes_on]
    return _Repeats(ends, lengths)


def _max_followers(text: Array, num_leading: int) -> int:
    """Returns the most distinct tokens that follow any one run of `num_leading` tokens."""
    num_ngrams = len(text) - num_leading
    if num_ngrams <= 0:
        return 0
    ngrams = np.zeros(num_ngrams, np.int64)
    for offset in range(num_leading + 1):
        ngrams = (ngrams << _TOKEN_BITS) | text[offset : offset + num_ngrams]
    ngrams.sort()
    distinct = ngrams[np.diff(ngrams, prepend=-1) != 0]
    _, counts = np.unique(distinct >> _TOKEN_BITS, return_counts=True)
    return int(counts.max())

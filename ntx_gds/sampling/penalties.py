"""The repeat, presence and frequency penalties change the scores of tokens that the text has."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.sampling.sampler_config import SamplerConfig

# One count of top logits serves a whole path of a draft tree, whose tokens are not yet known.
# So it leaves a margin for the penalties of so many more tokens.
MAX_DRAFT_PATH = 64


class TokenHistory:
    """Mirrors a request's growing list of tokens in an array, converting each token only once."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.int32)
        self._length = 0

    def view(self, token_ids: Sequence[int], path: Sequence[int] = ()) -> Array:
        """Returns the tokens followed by a path of draft tokens. The next call overwrites it."""
        num_known = min(self._length, len(token_ids))
        end = len(token_ids) + len(path)
        if end > len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * end)
        self._buffer[num_known:end] = [*token_ids[num_known:], *path]
        self._length = len(token_ids)
        return self._buffer[:end]


class Penalties:
    """Applies the three penalties of one request."""

    def __init__(self, config: SamplerConfig) -> None:
        self._config = config
        self._history = TokenHistory()
        self._token_counts: Counter[int] = Counter()
        self.depends_on_path = config.penalises_repeats
        self.can_raise_scores = (
            (config.penalises_repeats and config.repeat_penalty < 1)
            or config.presence_penalty < 0
            or config.frequency_penalty < 0
        )

    def count(self, token: int) -> None:
        """Counts a token of the answer."""
        self._token_counts[token] += 1

    def max_penalised(self, token_ids: Sequence[int]) -> int:
        """Returns a bound on the tokens that have a penalty, here or after any draft path."""
        config = self._config
        num_tokens = 0
        if config.penalises_repeats:
            num_tokens = len(token_ids) + MAX_DRAFT_PATH
            if config.repeat_last_n > 0:
                num_tokens = min(num_tokens, config.repeat_last_n)
        if config.penalises_counts:
            num_tokens += len(self._token_counts) + MAX_DRAFT_PATH
        return num_tokens

    def apply(
        self, tokens: Array, scores: Array, token_ids: Sequence[int], path: Sequence[int]
    ) -> None:
        """Changes, in place, the scores of the candidates that follow `token_ids` and `path`."""
        config = self._config
        if config.penalises_repeats:
            recent = self._history.view(token_ids, path)
            if config.repeat_last_n > 0:
                recent = recent[-config.repeat_last_n :]
            indices = np.flatnonzero(np.isin(tokens, recent))
            repeated = scores[indices]
            penalty = config.repeat_penalty
            scores[indices] = np.where(repeated > 0, repeated / penalty, repeated * penalty)

        if config.penalises_counts:
            amounts = {
                token: -config.presence_penalty - config.frequency_penalty * count
                for token, count in self._token_counts.items()
            }
            add_to_scores(scores, tokens, amounts)


def add_to_scores(scores: Array, tokens: Array, amounts: dict[int, float]) -> None:
    """Adds to the score of each token that has an amount, in place."""
    indices = np.flatnonzero(np.isin(tokens, list(amounts)))
    scores[indices] += [amounts[token] for token in tokens[indices].tolist()]

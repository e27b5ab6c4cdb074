"""The sampler picks a token from a row of logits.

It adds the logit bias, and then runs a chain of llama.cpp's samplers, in the order of its config.
The tokens that the model's file suppresses get a score of minus infinity, whatever their bias.
It samples by the Gumbel-max trick: it adds noise to each score, and takes the highest.

Most requests have the *usual chain*: penalties, top-k, top-p, min-p and temperature, or some of
them, in that order. That chain runs as a few operations, on many rows at once if there are many.

The sampler gets only the top logits of a row. An *index* is a place in that list, not a token id.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.errors import NtxError
from ntx_gds.sampling.dry import DryPenalty
from ntx_gds.sampling.dry_breakers import find_breakers
from ntx_gds.sampling.filters import FILTERS, top_k_indices
from ntx_gds.sampling.noise import MAX_TEMPERATURE, gumbel_noise, noise_key, noise_offset, toss_coin
from ntx_gds.sampling.penalties import Penalties, add_to_scores
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.tokenizer.tokenizer import Tokenizer

_USUAL_CHAIN = ("penalties", "dry", "top_k", "top_p", "min_p", "temperature")
_MAX_SCORE = 1e100  # A chain may have a step many times, which would otherwise overflow.

# Sampling as one array is quicker from so many rows on, with up to so many logits in each.
_MIN_BATCHED_ROWS = 4
_MAX_BATCHED_LOGITS = 512
_PADDING_TOKEN = 1 << 32  # This fills short rows, and sorts after every real token.

# These two are plain tuples, because one of each is made for every token of every request.
SampledToken = tuple[int, float]  # It has the token and the model's own log-probability of it.
SamplerInput = tuple["Sampler", TopLogits, Sequence[int]]  # The last item is the text so far.


class _UsualSettings(NamedTuple):
    """Holds the settings of the usual chain. A sampler that it lacks has its neutral value."""

    top_k: int
    top_p: float
    min_p: float
    temperature: float


def check_finite(logsumexp: float | Array) -> None:
    """Raises an error if a row's logsumexp shows that its logits hold a NaN or an infinity."""
    if not np.isfinite(logsumexp).all():
        raise NtxError(
            "The model's logits are not finite, so its weights are damaged. "
            "Download or convert it again."
        )


class Sampler:
    """Samples the tokens of one request, whose `token_ids` may only grow from call to call.

    The tokenizer knows the suppressed tokens and DRY's sequence breakers. Only DRY must have one.
    """

    def __init__(self, config: SamplerConfig, tokenizer: Tokenizer | None = None) -> None:
        self._config = config
        self._chain = config.active_samplers()
        self.suppressed_ids = np.fromiter(tokenizer.suppressed_ids if tokenizer else (), np.int64)
        self._noise_key = noise_key(config.seed)
        self._logit_bias = dict(config.logit_bias)
        self._rewards_tokens = any(bias > 0 for bias in self._logit_bias.values())
        self._temperature = config.temperature if "temperature" in self._chain else 1.0
        self._usual = self._usual_settings()

        self._penalties = Penalties(config)
        self._penalty_steps: dict[str, Penalties | DryPenalty] = {}
        for name in self._chain:
            if name == "penalties":
                self._penalty_steps[name] = self._penalties
            elif name == "dry":
                assert tokenizer, "DRY needs a tokenizer."
                breakers = find_breakers(tokenizer, config.dry_sequence_breakers)
                self._penalty_steps[name] = DryPenalty(config, breakers)
        self.depends_on_path = any(step.depends_on_path for step in self._penalty_steps.values())

    def num_logits_needed(self, vocab_size: int, token_ids: Sequence[int]) -> int:
        """Returns how many of the top logits give the same sample as the whole row would.

        That holds after `token_ids`, and after any path of draft tokens that follows them.
        """
        # A reward can lift a token from anywhere, but a penalty only lowers a known few.
        if self._rewards_tokens:
            return vocab_size
        config = self._config
        margin = len(self._logit_bias) + len(self.suppressed_ids)
        for name in self._chain:
            if name == "top_k":
                return min(config.top_k + margin, vocab_size)
            if name == "temperature":
                if config.temperature == 0:
                    return min(1 + margin, vocab_size)
            elif name == "min_p":
                margin += config.min_keep
            elif name in self._penalty_steps and not self._penalty_steps[name].can_raise_scores:
                margin += self._penalty_steps[name].max_penalised(token_ids)
            else:  # This step looks at every score, or can raise one.
                break
        return vocab_size

    def sample(
        self, top_logits: TopLogits, token_ids: Sequence[int], index: int | None = None
    ) -> SampledToken:
        """Samples the token that follows `token_ids`, and counts it.

        `index` is the choice that `sample_indices` has already made, if it has made one.
        """
        tokens, logits, logsumexp = top_logits
        if index is None:
            check_finite(logsumexp)
            index = self._choose_index(top_logits, token_ids)

        token = int(tokens[index])
        self._penalties.count(token)
        logprob = min(float(logits[index]) - logsumexp, 0.0)
        return token, logprob

    def run_chain(self, top_logits: TopLogits, token_ids: Sequence[int]) -> tuple[Array, Array]:
        """Runs the chain step by step. Returns the indices that it keeps, and their scores.

        The softmax of those scores is the distribution that the token is sampled from.
        """
        config = self._config
        scores = self._biased_scores(top_logits)
        indices = np.flatnonzero(scores > -np.inf)
        if not len(indices):
            raise NtxError("logit_bias bans every token that may come next. Ban fewer.")
        tokens = top_logits.token_ids[indices]
        scores = scores[indices]

        offset = self._noise_offset(len(token_ids))
        for name in self._chain:
            if name in self._penalty_steps:
                self._penalty_steps[name].apply(tokens, scores, token_ids, ())
            elif name == "temperature" and config.temperature:
                scores /= min(max(config.temperature, 1 / MAX_TEMPERATURE), MAX_TEMPERATURE)
            elif name != "xtc" or toss_coin(config.xtc_probability, offset):
                kept = FILTERS[name](config, tokens, scores)
                indices = indices[kept]
                tokens = tokens[kept]
                scores = scores[kept]
            np.clip(scores, -_MAX_SCORE, _MAX_SCORE, out=scores)
        return indices, scores

    def apply_penalties(
        self, top_logits: TopLogits, token_ids: Sequence[int], path: Sequence[int] = ()
    ) -> Array:
        """Returns the logits as float64 scores, with the logit bias and the penalties applied.

        `path` has the draft tokens that come between `token_ids` and these logits.
        """
        scores = self._biased_scores(top_logits)
        for step in self._penalty_steps.values():
            step.apply(top_logits.token_ids, scores, token_ids, path)
        return scores

    def noise(self, tokens: Array, positions: Sequence[int]) -> Array | float:
        """Returns what sampling adds to the score of each token. Each row has its own position."""
        if not self._temperature:
            return 0.0
        offsets = np.array([self._noise_offset(position) for position in positions], np.uint64)
        return gumbel_noise(self._temperature, tokens, offsets[:, None])

    def _choose_index(self, top_logits: TopLogits, token_ids: Sequence[int]) -> int:
        tokens = top_logits.token_ids
        offset = self._noise_offset(len(token_ids))
        usual = self._usual
        if usual is None:
            indices, scores = self.run_chain(top_logits, token_ids)
            noisy_scores = scores + gumbel_noise(1.0, tokens[indices], offset)
            return int(indices[noisy_scores.argmax()])

        scores = self.apply_penalties(top_logits, token_ids)
        top_k = top_k_indices(tokens, scores, usual.top_k)
        rank = _sample_rank(usual, tokens[top_k], scores[top_k], offset)
        return int(top_k[rank])

    def _usual_settings(self) -> _UsualSettings | None:
        """Returns None if the chain must run step by step, or is quicker that way."""
        config = self._config
        chain = self._chain
        is_in_usual_order = chain == tuple(name for name in _USUAL_CHAIN if name in chain)
        bans_tokens = -math.inf in self._logit_bias.values()  # Then no token may be left.
        if not is_in_usual_order or bans_tokens or config.min_keep > 1:
            return None
        if self._temperature == 0:
            return _UsualSettings(top_k=1, top_p=1.0, min_p=0.0, temperature=0.0)
        if "top_k" not in chain:
            return None  # The usual chain would sort the whole vocabulary.
        return _UsualSettings(
            top_k=config.top_k,
            top_p=config.top_p if "top_p" in chain else 1.0,
            min_p=config.min_p if "min_p" in chain else 0.0,
            temperature=self._temperature,
        )

    def _biased_scores(self, top_logits: TopLogits) -> Array:
        tokens = top_logits.token_ids
        scores = top_logits.logits.astype(np.float64)
        if self._logit_bias:
            add_to_scores(scores, tokens, self._logit_bias)
        if len(self.suppressed_ids):
            scores[np.isin(tokens, self.suppressed_ids)] = -np.inf
        return scores

    def _noise_offset(self, position: int) -> int:
        return noise_offset(self._noise_key, position)


def sample_indices(inputs: Sequence[SamplerInput]) -> list[int | None]:
    """Finds for many requests at once the index that `Sampler.sample` would choose for each.

    It gives None where batching would save nothing. It counts no token.
    """
    rows_by_settings: defaultdict[_UsualSettings, list[int]] = defaultdict(list)
    for row, (sampler, top_logits, _) in enumerate(inputs):
        is_short = len(top_logits.token_ids) <= _MAX_BATCHED_LOGITS
        if sampler._usual and is_short and math.isfinite(top_logits.logsumexp):
            rows_by_settings[sampler._usual].append(row)

    indices: list[int | None] = [None] * len(inputs)
    for settings, rows in rows_by_settings.items():
        if len(rows) >= _MIN_BATCHED_ROWS:
            group_indices = _sample_group(settings, [inputs[row] for row in rows])
            for row, index in zip(rows, group_indices, strict=True):
                indices[row] = index
    return indices


def _sample_group(settings: _UsualSettings, inputs: Sequence[SamplerInput]) -> list[int]:
    """Samples rows that share their temperature, top-k, top-p and min-p, as one padded array."""
    token_rows = []
    score_rows = []
    offsets = []
    for sampler, top_logits, token_ids in inputs:
        token_rows.append(top_logits.token_ids)
        score_rows.append(sampler.apply_penalties(top_logits, token_ids))
        offsets.append(sampler._noise_offset(len(token_ids)))
    noise_offsets = np.array(offsets, np.uint64)[:, None]

    lengths = np.array([len(row) for row in token_rows])
    is_filled = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.full(is_filled.shape, _PADDING_TOKEN)
    scores = np.full(is_filled.shape, -np.inf)
    tokens[is_filled] = np.concatenate(token_rows)
    scores[is_filled] = np.concatenate(score_rows)

    top_k = np.lexsort((tokens, -scores))[:, : settings.top_k]
    rows = np.arange(len(inputs))
    top_tokens = tokens[rows[:, None], top_k]
    top_scores = scores[rows[:, None], top_k]
    ranks = _sample_rank(settings, top_tokens, top_scores, noise_offsets)
    indices: list[int] = top_k[rows, ranks].tolist()
    return indices


def _sample_rank(
    settings: _UsualSettings, tokens: Array, scores: Array, noise_offsets: Array | int
) -> Array | int:
    """Applies top-p, min-p and the temperature, and returns the rank of the sampled token.

    The last axis holds the top-k in falling order. With several rows, the result has a rank for
    each, or is one rank for them all.
    """
    if not settings.temperature:
        return 0
    relative_probs = np.exp(scores - scores[..., :1])  # The likeliest token has 1.
    cumulative = relative_probs.cumsum(-1)
    is_kept = relative_probs >= settings.min_p
    # Top-p keeps a token if the likelier ones have not reached its share of the total.
    is_kept[..., 1:] &= cumulative[..., :-1] < settings.top_p * cumulative[..., -1:]

    max_kept = is_kept.sum(-1).max()
    if max_kept == 1:
        return 0
    noise = gumbel_noise(settings.temperature, tokens[..., :max_kept], noise_offsets)
    noisy_scores = scores[..., :max_kept] + noise
    ranks: Array = np.where(is_kept[..., :max_kept], noisy_scores, -np.inf).argmax(-1)
    return ranks

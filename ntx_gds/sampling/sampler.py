"""Picks a token from logits, in llama.cpp's order: bias, penalties, top-k, top-p, min-p, temperature."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.errors import NtxError

PENALTY_WINDOW = 64  # the latest tokens, those of the prompt included
_LONGEST_PATH = 64
_FEWEST_SHARED, _LONGEST_SHARED = (
    4,
    512,
)  # draws, and candidates of each, that are quicker as one array
_GOLDEN = 0x9E3779B97F4A7C15
_MIXING = [
    tuple(map(np.uint64, step))
    for step in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
]


@dataclass(frozen=True)
class SamplerConfig:
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 40  # 0 keeps all
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    seed: int | None = None
    presence_penalty: float = 0.0  # this and the next count the answer's own tokens, all of them
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()

    def __post_init__(self) -> None:
        for name, value, fine, wanted in (
            ("--temperature", self.temperature, 0 <= self.temperature < math.inf, "0 or more"),
            ("--top-k", self.top_k, self.top_k >= 0, "0 or more"),
            ("--top-p", self.top_p, 0 <= self.top_p <= 1, "from 0 to 1"),
            ("--min-p", self.min_p, 0 <= self.min_p <= 1, "from 0 to 1"),
            (
                "--repeat-penalty",
                self.repeat_penalty,
                1e-6 <= self.repeat_penalty <= 1e6,
                "above 0, where 1 is none",
            ),
            ("--seed", self.seed, self.seed is None or self.seed >= 0, "0 or more"),
            (
                "presence_penalty",
                self.presence_penalty,
                abs(self.presence_penalty) <= 2,
                "from -2 to 2",
            ),
            (
                "frequency_penalty",
                self.frequency_penalty,
                abs(self.frequency_penalty) <= 2,
                "from -2 to 2",
            ),
        ):
            if not fine:
                raise NtxError(f"{name} {value} is out of range. It must be {wanted}.")


def check_finite(logsumexp: float | Array) -> None:
    if not np.isfinite(logsumexp).all():
        raise NtxError(
            "The model's logits are not finite, so its weights are damaged. Download or convert it again."
        )


def largest(tokens: Array, scores: Array, count: int) -> Array:
    """The places of the best `count`, or of all for 0, in order. Of equal scores the lower token wins."""
    if 0 < count < len(scores) // 16:
        places = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        return places[np.lexsort((tokens[places], -scores[places]))[:count]]
    return np.lexsort((tokens, -scores))[: count or None]


def _add(scores: Array, tokens: Array, amounts: dict[int, float]) -> None:
    places = np.flatnonzero(np.isin(tokens, list(amounts)))
    scores[places] += [amounts[token] for token in tokens[places].tolist()]


class Sampler:
    """Draws by Gumbel-max, with noise that depends only on the seed, the place in the text and the token.

    So a seed gives the same text however the logits were batched, and a draft can foresee the draw.
    """

    def __init__(self, settings: SamplerConfig) -> None:
        self._settings = settings
        self._key = int(np.random.SeedSequence(settings.seed).generate_state(1, np.uint64)[0])
        self._bias, self._drawn = dict(settings.logit_bias), Counter[int]()

    def wanted(self, vocabulary: int) -> int:
        """How many of the largest logits `choose` needs."""
        s = self._settings
        # A reward can lift a token from anywhere; a penalty only lowers a known few.
        if (
            s.repeat_penalty < 1
            or min(s.presence_penalty, s.frequency_penalty, *(-b for b in self._bias.values())) < 0
        ):
            return vocabulary
        keep = 1 if s.temperature == 0 else s.top_k or vocabulary
        # One shortlist may serve a whole path of a tree, whose tokens are yet to be counted.
        counted = (
            len(self._drawn) + _LONGEST_PATH if s.presence_penalty or s.frequency_penalty else 0
        )
        return min(
            keep + PENALTY_WINDOW * (s.repeat_penalty > 1) + len(self._bias) + counted, vocabulary
        )

    def choose(
        self, candidates: TopLogits, history: Sequence[int], at: int | None = None
    ) -> tuple[int, float]:
        """The token after `history`, and the model's own log-probability of it. `at` is from `find_together`."""
        s, (tokens, logits, logsumexp) = self._settings, candidates
        if at is None:
            check_finite(logsumexp)
            scores = self.penalised(candidates, history)
            order = largest(tokens, scores, s.top_k if s.temperature else 1)
            at = int(order[_race(s, tokens[order], scores[order], self._offset(len(history)))])
        self._drawn[token := int(tokens[at])] += 1
        return token, min(float(logits[at]) - logsumexp, 0.0)

    def penalised(self, candidates: TopLogits, history: Sequence[int]) -> Array:
        s, tokens, scores = self._settings, candidates.tokens, candidates.logits.astype(np.float64)
        if self._bias:
            _add(scores, tokens, self._bias)
        if (penalty := s.repeat_penalty) != 1:
            recent = np.isin(tokens, history[-PENALTY_WINDOW:])
            scores = np.where(
                recent, np.where(scores > 0, scores / penalty, scores * penalty), scores
            )
        if s.presence_penalty or s.frequency_penalty:
            _add(
                scores,
                tokens,
                {t: -s.presence_penalty - s.frequency_penalty * n for t, n in self._drawn.items()},
            )
        return scores

    def noise(self, tokens: Array, place: int) -> Array | float:
        """What the draw at this place adds to each token's score."""
        temperature = self._settings.temperature
        return _noise(temperature, tokens, self._offset(place)) if temperature else 0.0

    def _offset(self, place: int) -> int:
        return ((place << 32) * _GOLDEN + self._key) % 2**64


def find_together(draws: Sequence[tuple[Sampler, TopLogits, Sequence[int]]]) -> list[int | None]:
    """Where in its candidates each one's next token is, as `choose` would find it. None where sharing saves nothing."""
    groups, found = defaultdict[tuple[float, ...], list[int]](list), dict[int, int]()
    for number, (sampler, (tokens, _, logsumexp), _) in enumerate(draws):
        if len(tokens) <= _LONGEST_SHARED and math.isfinite(logsumexp):
            s = sampler._settings
            groups[s.temperature, s.top_k, s.top_p, s.min_p].append(number)
    for numbers in groups.values():
        if len(numbers) >= _FEWEST_SHARED:
            found.update(
                zip(numbers, _find_alike([draws[number] for number in numbers]), strict=True)
            )
    return [found.get(number) for number in range(len(draws))]


def _find_alike(draws: Sequence[tuple[Sampler, TopLogits, Sequence[int]]]) -> list[int]:
    s, lengths = (
        draws[0][0]._settings,
        np.array([len(candidates.tokens) for _, candidates, _ in draws]),
    )
    filled = np.arange(lengths.max()) < lengths[:, None]
    tokens, scores = np.full(filled.shape, 1 << 32), np.full(filled.shape, -np.inf)
    tokens[filled] = np.concatenate([candidates.tokens for _, candidates, _ in draws])
    scores[filled] = np.concatenate(
        [sampler.penalised(candidates, history) for sampler, candidates, history in draws]
    )
    offsets = np.array(
        [[sampler._offset(len(history))] for sampler, _, history in draws], np.uint64
    )
    rows, order = np.arange(len(draws)), np.lexsort((tokens, -scores))[:, : s.top_k or None]
    winners = _race(s, tokens[rows[:, None], order], scores[rows[:, None], order], offsets)
    places: list[int] = order[rows, winners].tolist()
    return places


def _race(s: SamplerConfig, tokens: Array, scores: Array, offsets: Array | int) -> Array | int:
    """The winner's place along the last axis, which holds the top-k in order."""
    if not s.temperature:
        return 0
    odds = np.exp(scores - scores[..., :1])
    cumulative = odds.cumsum(-1)
    kept = odds >= s.min_p
    kept[..., 1:] &= cumulative[..., :-1] < s.top_p * cumulative[..., -1:]
    if (most := kept.sum(-1).max()) == 1:
        return 0
    noisy = scores[..., :most] + _noise(s.temperature, tokens[..., :most], offsets)
    winners: Array = np.where(kept[..., :most], noisy, -np.inf).argmax(-1)
    return winners


def _noise(temperature: float, tokens: Array, offsets: Array | int) -> Array:
    """From SplitMix64, as a function of its counter."""
    bits = tokens.astype(np.uint64) * np.uint64(_GOLDEN) + np.asarray(offsets, np.uint64)
    for shift, factor in _MIXING:
        bits = (bits ^ bits >> shift) * factor
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2.0**52
    noise: Array = -min(temperature, 1e30) * np.log(-np.log(uniform))
    return noise

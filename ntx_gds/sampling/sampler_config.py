"""A request's sampling settings have llama.cpp's names, neutral values and default order."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ntx_gds.errors import NtxError

# These are the samplers in their default order, each with the letter that stands for it.
_SAMPLER_BY_LETTER = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
}
DEFAULT_SAMPLERS = tuple(_SAMPLER_BY_LETTER.values())
_LACKING_SAMPLER_BY_LETTER = {"i": "infill", "a": "adaptive_p"}

# The keys are in lower case, without hyphens or underscores.
_SAMPLER_BY_SPELLING = {
    **{name.replace("_", ""): name for name in DEFAULT_SAMPLERS},
    "nucleus": "top_p",
    "temp": "temperature",
    "typ": "typ_p",
    "typical": "typ_p",
    "typicalp": "typ_p",
}

MAX_SAMPLERS = 32
MAX_BREAKERS = 64
_MAX_FACTOR = 1e6
_WINDOW_RANGE = "0 or more, or -1 for the whole context"

SamplingValues = Mapping[str, Any]  # These are the fields of `SamplerConfig` that someone has set.


@dataclass(frozen=True)
class SamplerConfig:
    """Holds a request's sampling settings. Making one checks their ranges."""

    temperature: float = 0.8  # 0 is greedy.
    top_k: int = 40  # 0 keeps all tokens.
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    seed: int | None = None
    # These two penalties count all of the answer's tokens, and none of the prompt's.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # A bias of minus infinity bans its token.
    # The repeat penalty sees so many of the latest tokens, the prompt's included. -1 is all.
    repeat_last_n: int = 64
    top_n_sigma: float = -1.0  # 0 or less is off.
    typical_p: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1  # More than 0.5 is off.
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    min_keep: int = 0  # Typical-p, top-p, min-p and XTC leave at least so many tokens.
    samplers: tuple[str, ...] = DEFAULT_SAMPLERS  # Only these run, and in this order.

    def __post_init__(self) -> None:
        self._require("temperature", 0 <= self.temperature < math.inf, "0 or more")
        self._require("top_k", self.top_k >= 0, "0 or more")
        for name in ("top_p", "min_p", "typical_p", "xtc_probability", "xtc_threshold"):
            self._require(name, 0 <= getattr(self, name) <= 1, "from 0 to 1")
        self._require("top_n_sigma", math.isfinite(self.top_n_sigma), "above 0, or -1 for none")
        self._require("min_keep", self.min_keep >= 0, "0 or more")
        self._require("seed", self.seed is None or self.seed >= 0, "0 or more")
        self._check_penalties()
        self._check_samplers()

    def active_samplers(self) -> tuple[str, ...]:
        """Returns `samplers` without those that cannot change which token is sampled."""
        is_active = {
            "penalties": self.penalises_repeats or self.penalises_counts,
            "dry": self.dry_multiplier != 0 and self.dry_penalty_last_n != 0,
            "top_n_sigma": self.top_n_sigma > 0,
            "top_k": self.top_k > 0,
            "typ_p": self.typical_p < 1,
            "top_p": self.top_p < 1,
            "min_p": self.min_p > 0,
            "xtc": self.xtc_probability > 0 and self.xtc_threshold <= 0.5,
            "temperature": self.temperature != 1,
        }
        active = [name for name in self.samplers if is_active[name]]
        if self.temperature != 0 or "temperature" not in active:
            return tuple(active)

        # Greedy sampling leaves one token, and these four filters never drop that one.
        before_greedy = active[: active.index("temperature")]
        while before_greedy and before_greedy[-1] in ("top_n_sigma", "top_k", "top_p", "min_p"):
            before_greedy.pop()
        return (*before_greedy, "temperature")

    @property
    def penalises_repeats(self) -> bool:
        return self.repeat_penalty != 1 and self.repeat_last_n != 0

    @property
    def penalises_counts(self) -> bool:
        return self.presence_penalty != 0 or self.frequency_penalty != 0

    def _check_penalties(self) -> None:
        is_factor = 1 / _MAX_FACTOR <= self.repeat_penalty <= _MAX_FACTOR
        self._require("repeat_penalty", is_factor, "above 0, where 1 is none")
        self._require("repeat_last_n", self.repeat_last_n >= -1, _WINDOW_RANGE)
        self._require("presence_penalty", abs(self.presence_penalty) <= 2, "from -2 to 2")
        self._require("frequency_penalty", abs(self.frequency_penalty) <= 2, "from -2 to 2")
        is_multiplier = 0 <= self.dry_multiplier <= _MAX_FACTOR
        self._require("dry_multiplier", is_multiplier, "from 0 to a million, where 0 is none")
        self._require("dry_base", 1 <= self.dry_base <= _MAX_FACTOR, "from 1 to a million")
        self._require("dry_allowed_length", self.dry_allowed_length >= 0, "0 or more")
        self._require("dry_penalty_last_n", self.dry_penalty_last_n >= -1, _WINDOW_RANGE)
        if len(self.dry_sequence_breakers) > MAX_BREAKERS:
            raise NtxError(
                f"There are {len(self.dry_sequence_breakers)} sequence breakers for DRY. "
                f"Give at most {MAX_BREAKERS}."
            )

    def _check_samplers(self) -> None:
        if len(self.samplers) > MAX_SAMPLERS:
            raise NtxError(
                f"--samplers names {len(self.samplers)} samplers. Give at most {MAX_SAMPLERS}."
            )
        for name in self.samplers:
            if name not in DEFAULT_SAMPLERS:
                raise NtxError(
                    f"--samplers names {name!r:.40}, which this runtime lacks. "
                    f"Choose from {', '.join(DEFAULT_SAMPLERS)}."
                )

    def _require(self, name: str, is_in_range: bool, allowed: str) -> None:
        if not is_in_range:
            value = getattr(self, name)
            raise NtxError(f"{flag_of(name)} {value} is out of range. It must be {allowed}.")


def flag_of(field: str) -> str:
    """Returns the command line's option for a field of `SamplerConfig`."""
    if field == "dry_sequence_breakers":
        return "--dry-sequence-breaker"
    return "--" + field.replace("_", "-")


def sampler_names(spelled: str | Sequence[str]) -> tuple[str, ...]:
    """Returns the usual name of each sampler. A name that we do not know stays as it is.

    A string is a letter for each sampler, or else names with semicolons or commas between them.
    `temp` and `typ` are names, though they could be read as letters.
    """
    if isinstance(spelled, str):
        by_letter = _SAMPLER_BY_LETTER | _LACKING_SAMPLER_BY_LETTER
        if spelled not in _SAMPLER_BY_SPELLING and set(spelled) <= by_letter.keys():
            return tuple(by_letter[letter] for letter in spelled)
        spelled = re.split("[;,]", spelled)

    names = [name.strip() for name in spelled if name.strip()]
    return tuple(_SAMPLER_BY_SPELLING.get(re.sub("[-_]", "", name.lower()), name) for name in names)

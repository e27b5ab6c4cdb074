"""These pydantic fields say how an answer is sampled. The bodies of every API may have them.

They take the spellings of llama.cpp's clients too, and yield only the values that a request sets.
"""

import json
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    PlainValidator,
    StringConstraints,
    model_validator,
)

from ntx_gds.protocol.request import MAX_STOP_CHARS, MAX_STOPS, AnswerOptions
from ntx_gds.protocol.validation.fields import Count, Fields, Items, JsonSchema
from ntx_gds.protocol.validation.logit_bias import BiasEntry, parse_logit_bias
from ntx_gds.sampling.sampler_config import (
    DEFAULT_SAMPLERS,
    MAX_BREAKERS,
    MAX_SAMPLERS,
    SamplerConfig,
    sampler_names,
)

NOT_SET = -1  # llama.cpp's clients send this as a seed or a limit, to leave it to the server.

# These are the spellings of a field, each of which wins over those after it.
SPELLINGS = {
    "max_tokens": ("n_predict", "max_tokens", "max_new_tokens"),
    "repeat_penalty": ("repeat_penalty", "repetition_penalty"),
    "typical_p": ("typical_p", "typ_p"),
}
_SAMPLER_FIELDS = tuple(field.name for field in fields(SamplerConfig))
_MAX_LIST_CHARS = 4096  # This bounds a list that comes as a string.


def _string_to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _parse_breakers(value: Any) -> Any:
    """Reads a list that is written as JSON in a string, as SillyTavern may send it."""
    if isinstance(value, str) and len(value) <= _MAX_LIST_CHARS:
        with suppress(ValueError, RecursionError):
            return json.loads(value or "[]")
    return value


def _split_samplers(value: Any) -> Any:
    if isinstance(value, str) and len(value) <= _MAX_LIST_CHARS:
        return list(sampler_names(value))
    return value


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Size = Annotated[int, Field(ge=0, lt=1 << 31)]
SizeOrAll = Annotated[int, Field(ge=-1, lt=1 << 31)]
Stop = Annotated[str, StringConstraints(max_length=MAX_STOP_CHARS)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_string_to_list)]
Breakers = Annotated[Items[Stop], Field(max_length=MAX_BREAKERS), BeforeValidator(_parse_breakers)]
Samplers = Annotated[Items[Stop], Field(max_length=MAX_SAMPLERS), BeforeValidator(_split_samplers)]


class SamplingFields(Fields):
    """Holds the sampling fields. One that the request leaves out is None."""

    max_tokens: Count | None = None
    stop: Stops | None = None

    # These have the same name and meaning in `SamplerConfig`.
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: SizeOrAll | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    top_n_sigma: float | None = None
    typical_p: Probability | None = Field(
        None, validation_alias=AliasChoices(*SPELLINGS["typical_p"])
    )
    xtc_probability: Probability | None = None
    xtc_threshold: Probability | None = None
    min_keep: Size | None = None
    repeat_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = Field(
        None, validation_alias=AliasChoices(*SPELLINGS["repeat_penalty"])
    )
    repeat_last_n: SizeOrAll | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    dry_multiplier: Annotated[float, Field(ge=0, le=1e6)] | None = None
    dry_base: Annotated[float, Field(le=1e6)] | None = None
    dry_allowed_length: Size | None = None
    dry_penalty_last_n: SizeOrAll | None = None
    dry_sequence_breakers: Breakers | None = None
    samplers: Samplers | None = None
    logit_bias: Annotated[tuple[BiasEntry, ...], PlainValidator(parse_logit_bias)] | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    ignore_eos: bool = False
    grammar: str = ""
    json_schema: JsonSchema | None = None  # An API's own field for a schema wins over this.

    @model_validator(mode="before")
    @classmethod
    def _normalize_numbers(cls, given: Any) -> Any:
        """Reads 5.0 as 5, drops each -1 that sets nothing, and gives the limit its usual name."""
        if not isinstance(given, dict):
            return given
        body = {
            key: int(value) if _is_whole_float(value) else value for key, value in given.items()
        }
        for name in ("seed", "max_completion_tokens", *SPELLINGS["max_tokens"]):
            if body.get(name) == NOT_SET:
                del body[name]
        limits = [body[name] for name in SPELLINGS["max_tokens"] if body.get(name) is not None]
        if limits:
            body["max_tokens"] = limits[0]
        return body

    def answer_options(self) -> AnswerOptions:
        """Returns the options that these fields set. An adapter adds those of its own fields."""
        stops = None
        if self.stop is not None:
            stops = [stop for stop in self.stop if stop]
        json_schema = self.json_schema
        if json_schema == {} and "grammar" in self.model_fields_set:
            json_schema = None  # A front end sends both fields, though its user has left one blank.
        return AnswerOptions(
            sampling=self._sampling(),
            max_tokens=self.max_tokens,
            stops=stops,
            ignore_eos=self.ignore_eos,
            grammar=self.grammar or None,
            json_schema=json_schema,
        )

    def _sampling(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _SAMPLER_FIELDS}
        if self.top_k is not None:
            values["top_k"] = max(self.top_k, 0)  # Both -1 and 0 turn top-k off.
        if self.dry_base is not None and self.dry_base < 1:
            values["dry_base"] = None  # llama-server takes its default for such a base too.
        if self.dry_sequence_breakers is not None:
            values["dry_sequence_breakers"] = tuple(self.dry_sequence_breakers)
        if self.samplers is not None:
            names = sampler_names(self.samplers)
            values["samplers"] = tuple(name for name in names if name in DEFAULT_SAMPLERS)
        return {name: value for name, value in values.items() if value is not None}

"""These pydantic fields say how an answer is sampled. The bodies of every API may have them."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints

from ntx_gds.protocol.fields import Count, Fields, Items, must_match
from ntx_gds.protocol.request import MAX_STOP_CHARS, MAX_STOPS, AnswerOptions

MAX_LOGIT_BIASES = 1024

# These fields have the same name and meaning in `SamplerConfig`.
_SAMPLER_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
)


def _string_to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _check_num_biases(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > MAX_LOGIT_BIASES:
        raise ValueError(f"it should have at most {MAX_LOGIT_BIASES} entries, not {len(value)}")
    return value


Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
TokenKey = Annotated[str, must_match("[0-9]{1,9}", "the key must be a token id")]
Stop = Annotated[str, StringConstraints(max_length=MAX_STOP_CHARS)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_string_to_list)]


class SamplingFields(Fields):
    """Holds the sampling fields. One that the request leaves out is None."""

    max_tokens: Count | None = None
    stop: Stops | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repeat_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[TokenKey, Bias], BeforeValidator(_check_num_biases)] = {}
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None

    def answer_options(self) -> AnswerOptions:
        """Returns the options that these fields set. An adapter adds those of its own fields."""
        stops = None
        if self.stop is not None:
            stops = [stop for stop in self.stop if stop]
        return AnswerOptions(sampling=self._sampling(), max_tokens=self.max_tokens, stops=stops)

    def _sampling(self) -> dict[str, Any]:
        sampling = self.model_dump(include=set(_SAMPLER_FIELDS), exclude_none=True)
        if self.top_k is not None:
            sampling["top_k"] = max(self.top_k, 0)  # Both -1 and 0 turn top-k off.
        if self.logit_bias:
            bias_by_token = {int(token): bias for token, bias in self.logit_bias.items()}
            sampling["logit_bias"] = tuple(bias_by_token.items())
        return sampling

"""These pydantic models validate the bodies of chat and completion requests."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from ntx_gds.protocol.fields import Fields, Items
from ntx_gds.protocol.openai.messages import Message
from ntx_gds.sampling.sampler import SamplerConfig

MAX_CHOICES = 128
MAX_STOPS = 32
MAX_STOP_CHARS = 256
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_MESSAGES = 8192
MAX_TOOLS = 256

_NUM_SEEDS = 1 << 64


def _must_match(pattern: str, message: str) -> AfterValidator:
    """Returns a validator that refuses, with `message`, a string that does not match in full."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(message)
        return text

    return AfterValidator(check)


def _string_to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _true_to_empty(schema: Any) -> Any:
    """Turns the schema `true` into `{}`, which allows any value too."""
    return {} if schema is True else schema


def _check_num_biases(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > MAX_LOGIT_BIASES:
        raise ValueError(f"it should have at most {MAX_LOGIT_BIASES} entries, not {len(value)}")
    return value


def _normalize_prompts(value: Any) -> Any:
    """Turns each form of `prompt` into a list of prompts."""
    is_list = isinstance(value, list)
    is_token_ids = is_list and len(value) > 0 and isinstance(value[0], int)
    prompts = value if is_list and not is_token_ids else [value]
    if not all(_is_prompt(prompt) for prompt in prompts):
        raise ValueError("it must be a string, a list of token ids, or a list of either")
    return prompts


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(token) is int for token in value)  # `isinstance` would accept a bool.
    return isinstance(value, str)


def _normalize_tool_choice(value: Any) -> Any:
    """Turns each form of `tool_choice` into the form that `allowed_tools` has."""
    if value in ("none", "auto", "required"):
        return {"mode": value}
    choice_type = value.get("type") if isinstance(value, dict) else None
    if choice_type == "function" and "function" in value:
        return {"mode": "required", "tools": [value], "single": True}
    if choice_type == "allowed_tools" and "allowed_tools" in value:
        return value["allowed_tools"]
    raise ValueError(
        'it must be none, auto, required, or {"type": "function", "function": {"name": ...}}'
    )


Count = Annotated[int, Field(ge=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
NumTopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, StringConstraints(max_length=MAX_STOP_CHARS)]
JsonSchema = Annotated[dict[str, Any], BeforeValidator(_true_to_empty)]
TokenKey = Annotated[str, _must_match("[0-9]{1,9}", "the key must be a token id")]
FunctionName = Annotated[
    str,
    _must_match(
        "[A-Za-z0-9_.:/-]{1,128}", "it must be 1 to 128 letters, digits or any of _ . : / -"
    ),
]


class StreamOptions(Fields):
    """Holds `stream_options`."""

    include_usage: bool = False


class NamedSchema(Fields):
    """Holds `response_format.json_schema`, of which only the schema matters."""

    definition: JsonSchema = Field(alias="schema")


class ResponseFormat(Fields):
    """Holds `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # llama.cpp's clients put the schema here, beside `type`.
    beside: JsonSchema | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _check_has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.beside is None:
            raise ValueError('the type json_schema needs "json_schema": {"schema": ...}')
        return self

    def answer_schema(self) -> dict[str, Any] | None:
        """Returns the JSON schema that the answer must follow, or None for free text."""
        if self.type == "text":
            return None
        if self.json_schema:
            return self.json_schema.definition
        if self.beside is not None:
            return self.beside
        return {"type": "object"}


class Request(Fields):
    """Holds the fields that chat and completion requests share."""

    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Annotated[Items[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_string_to_list)] = []
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Field(ge=0)] = SamplerConfig.temperature
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = SamplerConfig.top_k
    top_p: Probability = SamplerConfig.top_p
    min_p: Probability = SamplerConfig.min_p
    repeat_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = SamplerConfig.repeat_penalty
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[TokenKey, Bias], BeforeValidator(_check_num_biases)] = {}
    seed: Annotated[int, Field(ge=-(1 << 63), lt=_NUM_SEEDS)] | None = None
    response_format: ResponseFormat | None = None

    def stop_strings(self) -> list[str]:
        """Returns the stop strings, without any empty one."""
        return [stop for stop in self.stop if stop]

    def answer_schema(self) -> dict[str, Any] | None:
        """Returns the JSON schema that the answer must follow, or None for free text."""
        return self.response_format.answer_schema() if self.response_format else None

    def sampler_config(self, sample_index: int) -> SamplerConfig:
        """Returns the sampling settings for one of a prompt's `n` choices.

        The first choice has the seed as given. The index goes above the seed's 64 bits, so no two
        pairs of seed and index give the same random stream.
        """
        seed = None
        if self.seed is not None:
            seed = self.seed % _NUM_SEEDS + sample_index * _NUM_SEEDS
        bias_by_token = {int(token): bias for token, bias in self.logit_bias.items()}
        return SamplerConfig(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),  # Both -1 and 0 turn top-k off.
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=tuple(bias_by_token.items()),
            seed=seed,
        )


class CompletionRequest(Request):
    """Holds a request to /v1/completions. Each item of `prompt` is a text or a list of ids."""

    prompt: Annotated[list[Any], Field(min_length=1), BeforeValidator(_normalize_prompts)]
    logprobs: NumTopLogprobs | None = None
    echo: bool = False
    best_of: Count | None = None


class Function(Fields):
    """Describes a function that the model may call. `parameters` is a JSON schema."""

    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Fields):
    """Holds one item of `tools`."""

    type: Literal["function"]
    function: Function


class ToolChoice(Fields):
    """Holds `tool_choice`, in whichever form it came."""

    mode: Literal["none", "auto", "required"]
    tools: Items[Tool] | None = None  # None allows all of the request's tools.
    single: bool = False  # The request named one function, which is to be called once.


class ChatRequest(Request):
    """Holds a request to /v1/chat/completions."""

    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_normalize_tool_choice)] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

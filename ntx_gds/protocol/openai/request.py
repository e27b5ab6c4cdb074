"""The fields of the two requests."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from ntx_gds.protocol.fields import Fields, Items
from ntx_gds.protocol.openai.messages import Message
from ntx_gds.sampling.sampler import SamplerConfig

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_CHARS = 32, 256
MAX_ALTERNATIVES = 20
MAX_BIASES = 1024
MAX_MESSAGES = 8192
MAX_TOOLS = 256


def _matching(pattern: str, fault: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(fault)
        return text

    return AfterValidator(check)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _few_biases(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > MAX_BIASES:
        raise ValueError(f"it should have at most {MAX_BIASES} entries, not {len(value)}")
    return value


def _prompts(value: Any) -> Any:
    one = not isinstance(value, list) or (value and isinstance(value[0], int))
    prompts = [value] if one else value
    if not all(
        isinstance(p, str) or (isinstance(p, list) and all(type(t) is int for t in p))
        for p in prompts
    ):
        raise ValueError("it must be a string, a list of token ids, or a list of either")
    return prompts


def _tool_choice(value: Any) -> Any:
    """Each form becomes that of `allowed_tools`."""
    if value in ("none", "auto", "required"):
        return {"mode": value}
    kind = value.get("type") if isinstance(value, dict) else None
    if kind not in ("function", "allowed_tools") or kind not in value:
        raise ValueError(
            'it must be none, auto, required, or {"type": "function", "function": {"name": ...}}'
        )
    return (
        {"mode": "required", "tools": [value], "single": True}
        if kind == "function"
        else value[kind]
    )


Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Stop = Annotated[str, StringConstraints(max_length=MAX_STOP_CHARS)]
TokenKey = Annotated[str, _matching("[0-9]{1,9}", "the key must be a token id")]
Name = Annotated[
    str,
    _matching("[A-Za-z0-9_.:/-]{1,128}", "it must be 1 to 128 letters, digits or any of _ . : / -"),
]


class StreamOptions(Fields):
    include_usage: bool = False


class NamedSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    beside: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp's clients put it

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.beside is None:
            raise ValueError('the type json_schema needs "json_schema": {"schema": ...}')
        return self

    def definition(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.beside is None else self.beside


class Request(Fields):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Annotated[Items[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] = []
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Field(ge=0)] = SamplerConfig.temperature
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = SamplerConfig.top_k
    top_p: Share = SamplerConfig.top_p
    min_p: Share = SamplerConfig.min_p
    repeat_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = SamplerConfig.repeat_penalty
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[TokenKey, Bias], BeforeValidator(_few_biases)] = {}
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    response_format: ResponseFormat | None = None

    def stops(self) -> list[str]:
        return [stop for stop in self.stop if stop]

    def answer_schema(self) -> dict[str, Any] | None:
        return self.response_format.definition() if self.response_format else None

    def sampling(self, choice: int) -> SamplerConfig:
        """The first choice has the seed as given, and no two (seed, choice) share one."""
        return SamplerConfig(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=tuple({int(token): bias for token, bias in self.logit_bias.items()}.items()),
            seed=None if self.seed is None else self.seed % (1 << 64) + (choice << 64),
        )


class CompletionRequest(Request):
    prompt: Annotated[list[Any], Field(min_length=1), BeforeValidator(_prompts)]
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Count | None = None


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class ToolChoice(Fields):
    mode: Literal["none", "auto", "required"]
    tools: Items[Tool] | None = None
    single: bool = False


class ChatRequest(Request):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_tool_choice)] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

"""These pydantic models validate the bodies of /completion and /infill."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from ntx_gds.protocol.request import MAX_CHOICES, AnswerOptions
from ntx_gds.protocol.validation.fields import Fields, Items
from ntx_gds.protocol.validation.raw_prompt_fields import RawPromptFields

MAX_SNIPPETS = 1024
MAX_INDENT = 4096
MAX_RESPONSE_FIELDS = 256

# llama-server follows these fields. Those of other servers are ignored here, as they are there.
UNSUPPORTED_FIELDS = {
    "lora": "Remove it.",
    "image_data": "The model reads only text.",
    "post_sampling_probs": "Remove it, to get the model's own log-probabilities.",
}


def _normalize_prompts(value: Any) -> Any:
    """Turns each form of `prompt` into a list of prompts, each a list of texts and token ids."""
    is_several = isinstance(value, list) and not any(type(item) is int for item in value)
    prompts = []
    for prompt in value if is_several else [value]:
        parts = prompt if isinstance(prompt, list) else [prompt]
        if type(prompt) is int or not all(type(part) in (str, int) for part in parts):
            raise ValueError(
                "it must be a string, a list of strings and token ids, or a list of either. "
                "The model reads only text"
            )
        prompts.append(parts)
    return prompts


class NativeBody(RawPromptFields):
    """Holds the fields that both routes have."""

    n_cmpl: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n_cmpl", "n"))
    stream: bool = False
    n_indent: Annotated[int, Field(ge=0, le=MAX_INDENT)] = 0
    t_max_predict_ms: float = 0  # Any value up to 0 is no limit.
    return_tokens: bool = False
    timings_per_token: bool = False
    response_fields: Annotated[Items[str], Field(max_length=MAX_RESPONSE_FIELDS)] = []

    def answer_options(self) -> AnswerOptions:
        return replace(super().answer_options(), n=self.n_cmpl)


class CompletionBody(NativeBody):
    """Holds a request to /completion."""

    prompt: Annotated[list[Any], Field(min_length=1), BeforeValidator(_normalize_prompts)]


class _Snippet(Fields):
    text: str
    filename: str = "tmp"


class InfillBody(NativeBody):
    """Holds a request to /infill. `prompt` is the cursor's line, which follows `input_prefix`."""

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Items[_Snippet], Field(max_length=MAX_SNIPPETS)] = []
    prompt: str = ""

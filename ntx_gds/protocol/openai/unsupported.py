"""This module refuses the request fields that ntx-gds lacks and that would change the answer.

They come from OpenAI's API and from other servers. Any other unknown field is ignored, and
lacking_samplers.py names in the log those that are samplers.
"""

from typing import NamedTuple

from ntx_gds.protocol.errors import unsupported_error

CHAT_ONLY_FIELDS = (
    "messages",
    "tools",
    "max_completion_tokens",
    "top_logprobs",
    "chat_template_kwargs",
    "reasoning_effort",
    "continue_final_message",
)
COMPLETION_ONLY_FIELDS = ("prompt", "echo", "suffix")

_REMOVE = "Remove it."
_USE_RESPONSE_FORMAT = "Use response_format."
_USE_COMPLETIONS = "Send the whole prompt to /v1/completions."
_EMPTY_VALUES: tuple[object, ...] = (0, "", [], {})  # False equals 0, so it is among them.


class _Unsupported(NamedTuple):
    remedy: str
    # These values ask for nothing, so they are accepted. So is null.
    neutral_values: tuple[object, ...] = _EMPTY_VALUES


_UNSUPPORTED_FIELDS = {
    "functions": _Unsupported("Use tools and tool_choice.", (*_EMPTY_VALUES, "none", "auto")),
    "function_call": _Unsupported("Use tools and tool_choice.", (*_EMPTY_VALUES, "none", "auto")),
    "structured_outputs": _Unsupported(_USE_RESPONSE_FORMAT),
    "guided_json": _Unsupported(_USE_RESPONSE_FORMAT),
    "guided_regex": _Unsupported(_USE_RESPONSE_FORMAT),
    "guided_choice": _Unsupported(_USE_RESPONSE_FORMAT),
    "guided_grammar": _Unsupported(_USE_RESPONSE_FORMAT),
    "stop_token_ids": _Unsupported("Use stop."),
    "bad_words": _Unsupported("Use logit_bias."),
    "allowed_token_ids": _Unsupported("Use logit_bias."),
    "chat_template": _Unsupported(_USE_COMPLETIONS),
    "enable_thinking": _Unsupported("Put it in chat_template_kwargs.", ()),
    "documents": _Unsupported("Put it in chat_template_kwargs.", ()),
    "modalities": _Unsupported("The model writes only text.", (["text"], [])),
    "audio": _Unsupported("The model writes only text.", (["text"], [])),
    "web_search_options": _Unsupported(_REMOVE, ()),
    "moderation": _Unsupported(_REMOVE, ()),
    "length_penalty": _Unsupported(_REMOVE, (1,)),
    "skip_special_tokens": _Unsupported(_REMOVE, (True,)),
    "min_tokens": _Unsupported(_REMOVE),
    "use_beam_search": _Unsupported(_REMOVE),
    "include_stop_str_in_output": _Unsupported(_REMOVE),
    "prompt_logprobs": _Unsupported("Use echo with logprobs on /v1/completions."),
    "truncate_prompt_tokens": _Unsupported(_REMOVE),
    "lora": _Unsupported(_REMOVE),
}


def refuse_unsupported_fields(
    body: object, other_url: str = "", other_fields: tuple[str, ...] = ()
) -> None:
    """Raises for the first field that is unsupported, or that only the other route has."""
    if not isinstance(body, dict):  # Validation refuses it later.
        return
    for name, value in body.items():
        field = _UNSUPPORTED_FIELDS.get(name)
        if field and value is not None and value not in field.neutral_values:
            raise unsupported_error(name, field.remedy)
        if name in other_fields and value:
            raise unsupported_error(name, f"Remove it, or use {other_url}.", where=" here")

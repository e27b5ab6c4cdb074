"""Fields of OpenAI's and other servers' requests that would change the answer, and that ntx-gds does not have."""

from ntx_gds.protocol.errors import RequestError

_REMOVE = "Remove it."
_OFF: tuple[object, ...] = (0, "", [], {})  # 0 is also false
# The remedy, the values that ask for nothing, and the fields.
_GROUPS: list[tuple[str, tuple[object, ...], str]] = [
    ("Use tools and tool_choice.", (*_OFF, "none", "auto"), "functions function_call"),
    ("Use response_format.", _OFF, "grammar json_schema structured_outputs"),
    ("Use response_format.", _OFF, "guided_json guided_regex guided_choice guided_grammar"),
    ("Use repeat_penalty.", (1,), "repetition_penalty"),
    ("Use max_tokens.", (-1,), "n_predict max_new_tokens"),
    ("Use stop.", _OFF, "stop_token_ids"),
    ("Use logit_bias.", _OFF, "bad_words allowed_token_ids"),
    ("Send the whole prompt to /v1/completions.", _OFF, "chat_template continue_final_message"),
    ("Send the whole prompt to /v1/completions.", (True,), "add_generation_prompt"),
    ("Put it in chat_template_kwargs.", (), "enable_thinking documents"),
    ("The model writes only text.", (["text"], []), "modalities audio"),
    (_REMOVE, ("medium",), "verbosity"),
    (_REMOVE, (), "web_search_options moderation"),
    (_REMOVE, (1,), "typical_p tfs_z length_penalty skip_special_tokens"),
    (
        _REMOVE,
        _OFF,
        "suffix min_tokens ignore_eos use_beam_search include_stop_str_in_output prompt_logprobs",
    ),
    (
        _REMOVE,
        _OFF,
        "truncate_prompt_tokens top_a mirostat dry_multiplier xtc_probability dynatemp_range lora",
    ),
]
_FIELDS = {name: (remedy, neutral) for remedy, neutral, names in _GROUPS for name in names.split()}
CHAT_ONLY = (
    "messages",
    "tools",
    "max_completion_tokens",
    "top_logprobs",
    "chat_template_kwargs",
    "reasoning_effort",
)
COMPLETION_ONLY = ("prompt", "echo")


def unsupported(name: str, remedy: str = _REMOVE, where: str = "") -> RequestError:
    return RequestError(
        f"{name} is not supported{where}. {remedy}", param=name, code="unsupported_parameter"
    )


def refuse_unsupported(body: object, other_url: str, its_fields: tuple[str, ...]) -> None:
    for name, value in body.items() if isinstance(body, dict) else ():
        if name in _FIELDS and value is not None and value not in _FIELDS[name][1]:
            raise unsupported(name, _FIELDS[name][0])
        if name in its_fields and value:
            raise unsupported(name, f"Remove it, or use {other_url}.", " here")

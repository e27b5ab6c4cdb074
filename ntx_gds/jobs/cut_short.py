"""An answer whose JSON was cut short is a failure. This module says what would make it whole."""

import json
from typing import Any

from ntx_gds.jobs.rows import BatchItem, Failure
from ntx_gds.protocol.response import ResponseBuilder

CUT_SHORT = "cut_short"  # This is the row's error code.

_BY_FLAG = "-n cut its JSON short. Run the same command with a larger -n."
_BY_CONTEXT = (
    "The end of the context cut its JSON short, at {tokens} tokens. "
    "Run the same command with a larger -c."
)
_BY_FIELD = "Its own max_tokens cut its JSON short. Raise that, in a new input with a new -o."
_BY_STOP_STRING = "A stop string cut its JSON short. Answer it without one, with a new -o."
_BY_MODEL = (
    "The model wrote a tool call that is beyond repair. "
    "Make the tool strict, or use another seed, with a new -o."
)


def cut_short_failure(item: BatchItem, response: ResponseBuilder, body: dict[str, Any]) -> Failure:
    """Returns the failure of an item whose response is cut short. It keeps the response's body."""
    limits = {generation.cut_short_by for generation in response.generations}
    if "max_tokens" in limits:
        message = _BY_FIELD if item.defaults.max_tokens is None else _BY_FLAG
    elif "context" in limits:
        num_tokens = max(len(generation.token_ids) for generation in response.generations)
        message = _BY_CONTEXT.format(tokens=num_tokens)
    elif any(generation.stop_string for generation in response.generations):
        message = _BY_STOP_STRING
    else:
        message = _BY_MODEL
    return Failure(item.label, CUT_SHORT, message, body=body)


def wants_json(request_body: dict[str, Any]) -> bool:
    response_format = request_body.get("response_format")
    return isinstance(response_format, dict) and response_format.get("type") != "text"


def has_cut_json(response_body: Any, *, must_be_json: bool) -> bool:
    """Judges a stored row that has no error. In a job of format 1, it may still be cut short."""
    try:
        return any(_is_cut(choice, must_be_json) for choice in response_body["choices"])
    except (LookupError, TypeError, AttributeError):  # The user has edited the row.
        return False


def _is_cut(choice: dict[str, Any], must_be_json: bool) -> bool:
    met_limit = choice["finish_reason"] == "length"
    message = choice.get("message")
    if message and message.get("tool_calls"):
        return met_limit and not _is_whole(message["tool_calls"][-1]["function"]["arguments"])
    if not must_be_json:
        return False
    if message:
        return not _is_whole(message["content"], may_go_on=met_limit)
    # A completion may echo its prompt, so its text alone does not show that it was cut.
    return met_limit and not _is_whole(choice["text"])


def _is_whole(text: str, *, may_go_on: bool = True) -> bool:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    is_number = text[-1].isdigit()
    return not (is_number and may_go_on)

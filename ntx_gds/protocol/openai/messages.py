"""A chat request's messages, and the form in which templates expect them."""

from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ntx_gds.chat.template import Objects
from ntx_gds.protocol.body import parse_json
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.fields import Fields, Items


def _join_parts(content: Any) -> Any:
    return "\n".join(map(_part_text, content)) if isinstance(content, list) else content


def _part_text(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "refusal"):
        raise ValueError(
            f"it has a part of type {kind!r:.40}, and the model reads only text. Send parts of type text"
        )
    if not isinstance(text := part.get(kind), str):
        raise ValueError(f"it has a {kind} part without a string in its field {kind}")
    return text


def _parse_arguments(arguments: Any) -> Any:
    try:
        return parse_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except RequestError as error:
        raise ValueError(str(error).rstrip(".")) from None


class PastFunction(Fields):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parse_arguments)] = {}


class PastCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: PastFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_join_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastCall] | None = None
    tool_call_id: str | None = None


def for_template(messages: list[Message]) -> Objects:
    """Neighbouring system and developer messages become one system message."""
    plain = [_plain(message, index) for index, message in enumerate(messages)]
    runs = groupby(plain, _is_system)
    return [
        message
        for is_system, run in runs
        for message in ([_merge(list(run))] if is_system else run)
    ]


def system_first(messages: Objects) -> Objects:
    return [
        _merge(list(filter(_is_system, messages))),
        *(each for each in messages if not _is_system(each)),
    ]


def _plain(message: Message, index: int) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise RequestError(
            f"messages[{index}] has no content. Add it.", param=f"messages[{index}].content"
        )
    plain = {"role": message.role, "content": ""} | message.model_dump(exclude_none=True)
    if not message.tool_calls:  # templates test for the key
        plain.pop("tool_calls", None)
    return plain


def _is_system(message: dict[str, Any]) -> bool:
    return message["role"] in ("system", "developer")


def _merge(messages: Objects) -> dict[str, Any]:
    return {"role": "system", "content": "\n\n".join(message["content"] for message in messages)}

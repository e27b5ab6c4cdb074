"""This module validates a chat request's messages, and converts them for chat templates."""

from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ntx_gds.chat.template import JsonObjects
from ntx_gds.protocol.body import parse_json
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.fields import Fields, Items


def _join_content_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return "\n".join(_content_part_text(part) for part in content)


def _content_part_text(part: Any) -> str:
    part_type = part.get("type") if isinstance(part, dict) else None
    if part_type not in ("text", "refusal"):
        raise ValueError(
            f"it has a part of type {part_type!r:.40}, and the model reads only text. "
            "Send parts of type text"
        )
    text = part.get(part_type)
    if not isinstance(text, str):
        raise ValueError(f"it has a {part_type} part without a string in its field {part_type}")
    return text


def _parse_arguments(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return arguments
    try:
        return parse_json(arguments.strip() or "{}")
    except RequestError as error:
        raise ValueError(str(error).rstrip(".")) from None


class PastFunction(Fields):
    """Names the function of a past call. Clients send JSON text, but templates want a dict."""

    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parse_arguments)] = {}


class PastCall(Fields):
    """Holds a tool call that the assistant made earlier in the conversation."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: PastFunction


class Message(Fields):
    """Holds one message. Content that comes as a list of parts becomes one line for each part."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_join_content_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastCall] | None = None
    tool_call_id: str | None = None


def to_template_messages(messages: list[Message]) -> JsonObjects:
    """Converts messages to dicts. Adjacent system and developer messages become one."""
    dicts = [_to_dict(message, index) for index, message in enumerate(messages)]
    merged = []
    for is_system, group in groupby(dicts, _is_system):
        if is_system:
            merged.append(_merge_system_messages(list(group)))
        else:
            merged.extend(group)
    return merged


def move_system_first(messages: JsonObjects) -> JsonObjects:
    """Merges all the system messages into one, which opens the conversation."""
    system_messages = [message for message in messages if _is_system(message)]
    other_messages = [message for message in messages if not _is_system(message)]
    return [_merge_system_messages(system_messages), *other_messages]


def _to_dict(message: Message, index: int) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        path = f"messages[{index}]"
        raise RequestError(f"{path} has no content. Add it.", param=f"{path}.content")
    fields = {"role": message.role, "content": ""} | message.model_dump(exclude_none=True)
    if not message.tool_calls:  # Templates test for the key, so an empty list must go.
        fields.pop("tool_calls", None)
    return fields


def _is_system(message: dict[str, Any]) -> bool:
    return message["role"] in ("system", "developer")


def _merge_system_messages(messages: JsonObjects) -> dict[str, Any]:
    content = "\n\n".join(message["content"] for message in messages)
    return {"role": "system", "content": content}

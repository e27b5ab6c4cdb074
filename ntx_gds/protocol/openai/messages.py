"""This module validates a chat request's messages, and converts them to neutral ones."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.request import Message, PastCall, Role
from ntx_gds.protocol.validation.fields import Fields, Items
from ntx_gds.protocol.validation.past_arguments import read_arguments

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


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
    if isinstance(arguments, dict):
        return arguments
    return read_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))


Content = Annotated[str | None, BeforeValidator(_join_content_parts)]
# Some clients number their calls.
_CallId = Annotated[str, Field(strict=False, coerce_numbers_to_str=True)]


class FunctionCallFields(Fields):
    """Names the function of a past call."""

    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parse_arguments)] = {}

    def to_call(self, call_id: str | None) -> PastCall:
        return PastCall(id=call_id, name=self.name, arguments=self.arguments)


class ToolCallFields(Fields):
    """Holds a tool call that the assistant made earlier in the conversation."""

    id: _CallId | None = None
    type: Literal["function"] = "function"
    function: FunctionCallFields


class MessageFields(Fields):
    """Holds one message. Content that comes as a list of parts becomes one line for each part."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    refusal: str = ""
    name: str | None = None
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[ToolCallFields] = []
    function_call: FunctionCallFields | None = None  # This is the older form of one tool call.
    tool_call_id: _CallId | None = None


def to_messages(messages: Sequence[MessageFields]) -> list[Message]:
    """Converts validated messages to neutral ones."""
    return [_to_message(message, index) for index, message in enumerate(messages)]


def _to_message(message: MessageFields, index: int) -> Message:
    if message.content is None and message.role not in ("assistant", "function"):
        path = f"messages[{index}]"
        raise RequestError(f"{path} has no content. Add it.", param=f"{path}.content")
    calls = [call.function.to_call(call.id) for call in message.tool_calls]
    if message.function_call and not calls:
        calls = [message.function_call.to_call(None)]
    return Message(
        role=_ROLES[message.role],
        content=message.content or message.refusal,
        name=message.name,
        reasoning=message.reasoning,
        tool_calls=calls,
        tool_call_id=message.tool_call_id,
    )

"""This module converts neutral messages and tools to the dicts that chat templates take."""

from collections.abc import Sequence

from ntx_gds.chat.template import JsonObjects
from ntx_gds.protocol.request import Function, Json, Message, PastCall


def to_template_messages(messages: Sequence[Message]) -> JsonObjects:
    """Converts messages to dicts."""
    return [_message_dict(message) for message in messages]


def to_template_tools(functions: Sequence[Function]) -> JsonObjects:
    """Converts tools to dicts, in the shape of OpenAI's chat API, which templates expect."""
    tools = []
    for function in functions:
        if function.is_deferred:
            continue
        fields = {
            "name": function.name,
            "description": function.description,
            "parameters": function.parameters,
        }
        tools.append({"type": "function", "function": _without_nulls(fields)})
    return tools


def _message_dict(message: Message) -> Json:
    """Templates test whether a key is there, so an empty field is left out."""
    fields = {
        "role": message.role,
        "content": message.content,
        "name": message.name,
        "reasoning_content": message.reasoning or None,
        "tool_calls": [_call_dict(call) for call in message.tool_calls] or None,
        "tool_call_id": message.tool_call_id,
    }
    return _without_nulls(fields)


def _call_dict(call: PastCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return _without_nulls({"id": call.id, "type": "function", "function": function})


def _without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}

"""Writes `turn_cost`'s conversation as a request to each API, for one streamed token."""

import json
from collections.abc import Callable
from typing import NamedTuple

from tools.bench.turn_cost.agent import Conversation, Json


class Api(NamedTuple):
    """Describes a route. `one_call` has the fields that allow only one call in an answer."""

    url: str
    make_body: Callable[[Conversation], Json]
    one_call: Json


def _chat_body(conversation: Conversation) -> Json:
    messages: list[Json] = [{"role": "system", "content": conversation.system}]
    for round_ in conversation.rounds:
        if round_.task:
            messages.append({"role": "user", "content": round_.task})
        function = {"name": round_.tool, "arguments": json.dumps(round_.arguments)}
        answer = {
            "role": "assistant",
            "reasoning_content": round_.reasoning,
            "content": round_.text,
            "tool_calls": [{"id": round_.call_id, "type": "function", "function": function}],
        }
        result = {"role": "tool", "tool_call_id": round_.call_id, "content": round_.result}
        messages += [answer, result]

    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.schema}
        for tool in conversation.tools
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    return {"messages": messages, "tools": tools, "max_tokens": 1}


def _responses_body(conversation: Conversation) -> Json:
    items: list[Json] = []
    for round_ in conversation.rounds:
        if round_.task:
            task = [{"type": "input_text", "text": round_.task}]
            items.append({"type": "message", "role": "user", "content": task})
        reasoning = [{"type": "reasoning_text", "text": round_.reasoning}]
        text = [{"type": "output_text", "text": round_.text}]
        function = {"name": round_.tool, "arguments": json.dumps(round_.arguments)}
        items += [
            {"type": "reasoning", "summary": [], "content": reasoning},
            {"type": "message", "role": "assistant", "content": text},
            {"type": "function_call", "call_id": round_.call_id, **function},
            {"type": "function_call_output", "call_id": round_.call_id, "output": round_.result},
        ]

    tools = [
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.schema,
            "strict": False,
        }
        for tool in conversation.tools
    ]
    return {
        "instructions": conversation.system,
        "input": items,
        "tools": tools,
        "store": False,
        "max_output_tokens": 1,
    }


def _messages_body(conversation: Conversation) -> Json:
    messages: list[Json] = []
    for round_ in conversation.rounds:
        if round_.task:
            messages.append({"role": "user", "content": [{"type": "text", "text": round_.task}]})
        call = {"id": round_.call_id, "name": round_.tool, "input": round_.arguments}
        answer = [
            {"type": "thinking", "thinking": round_.reasoning, "signature": ""},
            {"type": "text", "text": round_.text},
            {"type": "tool_use", **call},
        ]
        result = {"type": "tool_result", "tool_use_id": round_.call_id, "content": round_.result}
        messages.append({"role": "assistant", "content": answer})
        messages.append({"role": "user", "content": [result]})

    tools = [
        {"name": tool.name, "description": tool.description, "input_schema": tool.schema}
        for tool in conversation.tools
    ]
    return {"system": conversation.system, "messages": messages, "tools": tools, "max_tokens": 1}


APIS = {
    "chat": Api("/v1/chat/completions", _chat_body, {"parallel_tool_calls": False}),
    "responses": Api("/v1/responses", _responses_body, {"parallel_tool_calls": False}),
    "messages": Api(
        "/v1/messages",
        _messages_body,
        {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
    ),
}

"""This module reshapes tools, past calls and their results, so that a template writes them."""

import json
from typing import Any

from ntx_gds.chat.escaper import EscapedText
from ntx_gds.chat.reasoning import THINK_CLOSE, THINK_OPEN
from ntx_gds.chat.template import ChatTemplate, JsonObjects
from ntx_gds.protocol.tools.formats import DEEPSEEK_FORMATS, ToolCallFormat


def adapt_past_calls(
    messages: JsonObjects, tool_format: ToolCallFormat, template: ChatTemplate
) -> JsonObjects:
    """Returns the messages, with past tool calls in a form that the template writes correctly.

    Each turn's calls must be followed by their results, as `pair_results` leaves them.
    """
    # DeepSeek's templates disagree on the type of `arguments`, and some drop calls or leave them
    # unclosed. So we write their calls ourselves, as for a template that never reads them.
    template_ignores_calls = tool_format.is_json and "tool_calls" not in template.source
    ignores_reasoning = template.has_reasoning and "reasoning_content" not in template.source
    if template_ignores_calls and ignores_reasoning:
        messages = [_move_reasoning_to_content(message) for message in messages]
    if tool_format in DEEPSEEK_FORMATS or template_ignores_calls:
        return [_move_calls_to_content(message, tool_format, template) for message in messages]
    if tool_format.numbered:
        restart_each_turn = "loop.index0" in template.source
        return _renumber_calls(messages, tool_format, restart_each_turn=restart_each_turn)
    if tool_format.between_calls is None:
        return _split_parallel_calls(messages)
    return messages


def adapt_tools(
    messages: JsonObjects, tools: JsonObjects, tool_format: ToolCallFormat, template: ChatTemplate
) -> tuple[JsonObjects, JsonObjects | None]:
    """Returns the messages and the tools to give the template.

    DeepSeek's templates never list the tools, so for them the system message does.
    """
    if "tools" in template.source:
        return messages, tools

    paragraphs: list[str] = []
    if messages[0]["role"] == "system":
        paragraphs.append(template.escape(messages[0]["content"]))
        messages = messages[1:]
    paragraphs.append("## Tools\nYou can call these tools:")
    for tool in tools:
        paragraphs.append(template.escape(_describe_function(tool["function"])))
    paragraphs.append(_describe_format(tool_format))
    system_message = {"role": "system", "content": EscapedText("\n\n".join(paragraphs))}
    return [system_message, *messages], None


def _describe_function(function: dict[str, Any]) -> str:
    description = function.get("description", "")
    parameters = json.dumps(function.get("parameters", {}), ensure_ascii=False)
    return f"### {function['name']}\nDescription: {description}\n\nParameters: {parameters}"


def _describe_format(tool_format: ToolCallFormat) -> str:
    call = _format_call(tool_format, "tool_name", '{"parameter_name": "value"}')
    example = _join_calls(tool_format, [call])
    return (
        f"Call tools in exactly this form:\n{example}\n\n"
        "The name must be one of those above, "
        "and the arguments must be JSON that fits its parameters. "
        f"Several calls may stand between {tool_format.markers[0]} and {tool_format.after_calls}."
    )


def _format_call(tool_format: ToolCallFormat, name: str, arguments: str) -> str:
    header = f"{tool_format.call_start}{tool_format.before_name}{name}{tool_format.after_name}"
    return f"{header}{arguments}{tool_format.call_end}"


def _join_calls(tool_format: ToolCallFormat, calls: list[str]) -> str:
    separator = "; " if tool_format.between_calls is None else tool_format.between_calls
    start = tool_format.markers[0] + tool_format.before_calls
    return start + separator.join(calls) + tool_format.after_calls


def _move_reasoning_to_content(message: dict[str, Any]) -> dict[str, Any]:
    """Keeps the reasoning before a message's calls. Without it, SmolLM3 stops reasoning."""
    if "tool_calls" not in message or "reasoning_content" not in message:
        return message
    moved = dict(message)
    block = f"{THINK_OPEN}\n{moved.pop('reasoning_content')}\n{THINK_CLOSE}\n\n"
    return moved | {"content": block + message["content"]}


def _move_calls_to_content(
    message: dict[str, Any], tool_format: ToolCallFormat, template: ChatTemplate
) -> dict[str, Any]:
    """Writes a message's calls, if it has any, into its content as the model would write them.

    The format's delimiters may become control tokens, but nothing that the client sent may.
    """
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call["function"]
        quoted_name = template.escape(json.dumps(function["name"], ensure_ascii=False))
        arguments = template.escape(json.dumps(function["arguments"], ensure_ascii=False))
        calls.append(_format_call(tool_format, quoted_name[1:-1], arguments))
    content = template.escape_answer(message) + _join_calls(tool_format, calls)
    other_fields = {key: value for key, value in message.items() if key != "tool_calls"}
    return other_fields | {"content": EscapedText(content)}


def _split_parallel_calls(messages: JsonObjects) -> JsonObjects:
    """Gives each call a message of its own, followed by its result.

    A template that takes one call in a turn credits each result to the latest call.
    """
    remaining = iter(messages)
    split_messages = []
    for message in remaining:
        if "tool_calls" not in message:
            split_messages.append(message)
        for index, call in enumerate(message.get("tool_calls", [])):
            # Only the first call keeps the message's content and reasoning.
            turn = message if index == 0 else {"role": message["role"], "content": ""}
            split_messages.append(turn | {"tool_calls": [call]})
            split_messages.append(next(remaining))
    return split_messages


def _renumber_calls(
    messages: JsonObjects, tool_format: ToolCallFormat, *, restart_each_turn: bool
) -> JsonObjects:
    """Replaces the call ids with ids such as `functions.weather:0`, in results too.

    The id is also how the model names the function, so any other id would teach it a wrong form.
    """
    renumbered = []
    number = 0
    new_ids = {}
    for message in messages:
        if "tool_calls" in message:
            if restart_each_turn:
                number = 0
            calls = []
            for call in message["tool_calls"]:
                new_id = f"{tool_format.before_name}{call['function']['name']}:{number}"
                number += 1
                new_ids[call["id"]] = new_id
                calls.append(call | {"id": new_id})
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and "tool_call_id" in message:
            message = message | {"tool_call_id": new_ids[message["tool_call_id"]]}
        renumbered.append(message)
    return renumbered

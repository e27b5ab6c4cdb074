"""This module reshapes tools, past calls and their results, so that a template writes them."""

import json
from collections import defaultdict, deque
from typing import Any

from ntx_gds.chat.escaper import EscapedText
from ntx_gds.chat.template import ChatTemplate, JsonObjects
from ntx_gds.protocol.tools.formats import DEEPSEEK_FORMATS, HARMONY, ToolCallFormat


def adapt_past_calls(
    messages: JsonObjects, tool_format: ToolCallFormat, template: ChatTemplate
) -> JsonObjects:
    """Returns the messages, with past tool calls in a form that the template writes correctly."""
    # DeepSeek's templates disagree on the type of `arguments`, and some drop calls or leave them
    # unclosed. So we write their calls ourselves, as for a template that never reads them.
    template_ignores_calls = tool_format.is_json and "tool_calls" not in template.source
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
    if tool_format is HARMONY:
        return messages, [_with_description(tool) for tool in tools]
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


def _with_description(tool: dict[str, Any]) -> dict[str, Any]:
    """Gives a tool an empty description if it has none, since Harmony's templates need one."""
    function = {"description": ""} | tool["function"]
    return tool | {"function": function}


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
    content = template.escape(message["content"]) + _join_calls(tool_format, calls)
    return {"role": message["role"], "content": EscapedText(content)}


def _split_parallel_calls(messages: JsonObjects) -> JsonObjects:
    """Gives each call a message of its own, followed by its results.

    A template that takes one call in a turn credits each result to the latest call.
    """
    remaining = deque(messages)
    split_messages = []
    while remaining:
        message = remaining.popleft()
        if "tool_calls" not in message:
            split_messages.append(message)
            continue

        results = []
        while remaining and remaining[0]["role"] == "tool":
            results.append(remaining.popleft())
        calls = message["tool_calls"]
        results_by_call = _match_results(calls, results)
        for index, call in enumerate(calls):
            # Only the first call keeps the message's content and reasoning.
            turn = message if index == 0 else {"role": message["role"], "content": ""}
            split_messages.append(turn | {"tool_calls": [call]})
            split_messages += results_by_call[index]
    return split_messages


def _match_results(calls: JsonObjects, results: JsonObjects) -> list[JsonObjects]:
    """Returns the results of each call. They are matched by id, or failing that by position."""
    index_by_id = {call["id"]: index for index, call in enumerate(calls) if "id" in call}
    if len(index_by_id) < len(calls):  # The ids do not tell the calls apart.
        index_by_id = {}
    results_by_call: list[JsonObjects] = [[] for _ in calls]
    for position, result in enumerate(results):
        default_index = min(position, len(calls) - 1)
        index = index_by_id.get(result.get("tool_call_id"), default_index)
        results_by_call[index].append(result)
    return results_by_call


def _renumber_calls(
    messages: JsonObjects, tool_format: ToolCallFormat, *, restart_each_turn: bool
) -> JsonObjects:
    """Replaces the client's call ids with ids such as `functions.weather:0`, in results too.

    The id is also how the model names the function, so any other id would teach it a wrong form.
    """
    renumbered = []
    number = 0
    # This maps the client's ids to ours, for the latest calls. A client may repeat an id.
    new_ids: dict[str | None, deque[str]] = defaultdict(deque)
    for message in messages:
        if "tool_calls" in message:
            if restart_each_turn:
                number = 0
            new_ids.clear()
            calls = []
            for call in message["tool_calls"]:
                new_id = f"{tool_format.before_name}{call['function']['name']}:{number}"
                number += 1
                new_ids[call.get("id")].append(new_id)
                calls.append(call | {"id": new_id})
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            unanswered_ids = new_ids[message.get("tool_call_id")]
            if unanswered_ids:
                message = message | {"tool_call_id": unanswered_ids.popleft()}
        renumbered.append(message)
    return renumbered

"""Puts tools, earlier calls and their results in a form that the template will write."""

import json
from collections import defaultdict, deque
from typing import Any

from ntx_gds.chat.template import ChatTemplate, Guarded, Objects
from ntx_gds.protocol.tools.formats import DEEPSEEK, HARMONY, ToolCallFormat


def with_past_calls(messages: Objects, style: ToolCallFormat, template: ChatTemplate) -> Objects:
    # DeepSeek's templates disagree on the type of `arguments`, and some drop calls or leave them unclosed.
    if style in DEEPSEEK or (style.in_json and "tool_calls" not in template.source):
        return [
            _calls_as_content(each, style, template) if "tool_calls" in each else each
            for each in messages
        ]
    if style.numbered:
        return _numbered(messages, style, by_turn="loop.index0" in template.source)
    return _one_call_each(messages) if style.between is None else messages


def with_tools(
    messages: Objects, tools: Objects, style: ToolCallFormat, template: ChatTemplate
) -> tuple[Objects, Objects | None]:
    """The messages and the tools for the template. DeepSeek's leave it to the system message to list the tools."""
    if style is HARMONY:  # its templates fail without a description
        return messages, [
            tool | {"function": {"description": ""} | tool["function"]} for tool in tools
        ]
    if "tools" in template.source:
        return messages, tools
    system = [template.as_text(messages[0]["content"])] if messages[0]["role"] == "system" else []
    listed = (template.as_text(_described(tool["function"])) for tool in tools)
    example = _written(style, [("tool_name", '{"parameter_name": "value"}')])
    rules = (
        f"Call tools in exactly this form:\n{example}\n\n"
        "The name must be one of those above, and the arguments must be JSON that fits its parameters. "
        f"Several calls may stand between {style.markers[0]} and {style.after}."
    )
    text = "\n\n".join([*system, "## Tools\nYou can call these tools:", *listed, rules])
    return [{"role": "system", "content": Guarded(text)}, *messages[len(system) :]], None


def _described(function: dict[str, Any]) -> str:
    parameters = json.dumps(function.get("parameters", {}), ensure_ascii=False)
    return f"### {function['name']}\nDescription: {function.get('description', '')}\n\nParameters: {parameters}"


def _written(style: ToolCallFormat, calls: list[tuple[str, str]]) -> str:
    each = (
        f"{style.opening}{style.before_name}{name}{style.after_name}{text}{style.closing}"
        for name, text in calls
    )
    return (
        style.markers[0]
        + style.before
        + ("; " if style.between is None else style.between).join(each)
        + style.after
    )


def _calls_as_content(
    message: dict[str, Any], style: ToolCallFormat, template: ChatTemplate
) -> dict[str, Any]:
    def text(value: object) -> str:
        return template.as_text(json.dumps(value, ensure_ascii=False))

    functions = (call["function"] for call in message["tool_calls"])
    calls = [(text(each["name"])[1:-1], text(each["arguments"])) for each in functions]
    return {
        "role": message["role"],
        "content": Guarded(template.as_text(message["content"]) + _written(style, calls)),
    }


def _one_call_each(messages: Objects) -> Objects:
    """Each call is followed by its result, which templates credit to the latest call."""
    rest, turns = deque(messages), []
    while rest:
        message = rest.popleft()
        if "tool_calls" not in message:
            turns.append(message)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        calls = message["tool_calls"]
        places = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
        if len(places) < len(calls):  # the ids do not tell the calls apart, so the order must
            places = {}
        answers = defaultdict(list)
        for place, result in enumerate(results):
            answers[places.get(result.get("tool_call_id"), min(place, len(calls) - 1))].append(
                result
            )
        for place, call in enumerate(calls):
            turn = {"role": message["role"], "content": ""} if place else message
            turns += [turn | {"tool_calls": [call]}, *answers[place]]
    return turns


def _numbered(messages: Objects, style: ToolCallFormat, *, by_turn: bool) -> Objects:
    """A call's id is also how the model names the function, so any other id would teach it a wrong form."""
    turns, count = [], 0
    ids: dict[str | None, deque[str]] = defaultdict(
        deque
    )  # of the latest calls: ours, by the client's
    for message in messages:
        if "tool_calls" in message:
            calls, count = [], 0 if by_turn else count
            ids.clear()
            for call in message["tool_calls"]:
                calls.append(
                    call | {"id": f"{style.before_name}{call['function']['name']}:{count}"}
                )
                ids[call.get("id")].append(calls[-1]["id"])
                count += 1
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and (ours := ids[message.get("tool_call_id")]):
            message = message | {"tool_call_id": ours.popleft()}
        turns.append(message)
    return turns

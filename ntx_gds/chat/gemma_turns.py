"""This module makes Gemma 4's templates write past turns as the model wrote them.

In Gemma 4, all the rounds of tool use and the answer after them are one turn:

    <|turn>model
    Let me look.<|tool_call>...<tool_call|><|tool_response>...<tool_response|>It rains.<turn|>

The templates move `Let me look.` behind the result, and end the turn there without opening the
next. The model would then answer outside any turn, and the cached prefix would be lost. So the
text is given to them as the name of a first call, whose tags are removed from the prompt.
"""

import re
from typing import Any

CALL_MARKER = "<|tool_call>"
CALL_START = f"{CALL_MARKER}call:"

_MARK = "\udbfe"  # This is a lone surrogate, which no escaped text holds.
_MODEL_TURN = "<|turn>model\n"
_TURN_END = "<turn|>\n"
_RESULT_END = "<tool_response|>"
_TEXT_OUTSIDE_TURN = re.compile(r"<turn\|>\n(?!<\|turn>|\Z)")


def with_text_before_calls(message: dict[str, Any]) -> dict[str, Any]:
    """Returns an escaped message whose content, if it has calls too, is in a call before them."""
    content = message.get("content")
    if not message.get("tool_calls") or not content or not isinstance(content, str):
        return message
    function = {"name": _MARK + content + _MARK, "arguments": {}}
    calls = [{"id": "text", "type": "function", "function": function}, *message["tool_calls"]]
    return message | {"content": "", "tool_calls": calls}


def with_results_in_calling_turn(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Moves results into `tool_responses`, the only place where the first templates read them."""
    moved: list[dict[str, Any]] = []
    for message in messages:
        if message.get("role") == "tool" and moved and moved[-1].get("tool_calls"):
            result = {"name": message.get("name", ""), "response": message.get("content", "")}
            results = [*moved[-1].get("tool_responses", []), result]
            moved[-1] = moved[-1] | {"tool_responses": results}
        else:
            moved.append(message)
    return moved


def repair_turns(prompt: str) -> str:
    """Unwraps the text before calls, and opens and closes each turn exactly once."""
    prompt = prompt.replace(CALL_START + _MARK, "").replace(_MARK + "{}<tool_call|>", "")
    prompt = prompt.replace(_RESULT_END + _MODEL_TURN, _RESULT_END)
    prompt = prompt.replace(f"{_RESULT_END}<|turn>", f"{_RESULT_END}{_TURN_END}<|turn>")
    return _TEXT_OUTSIDE_TURN.sub(_TURN_END + _MODEL_TURN, prompt)

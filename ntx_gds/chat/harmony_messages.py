"""This module reshapes earlier messages for Harmony's templates."""

from typing import Any

from ntx_gds.chat.harmony import MESSAGE_SEPARATOR
from ntx_gds.chat.reasoning import split_tagged_reasoning


def to_harmony_message(message: dict[str, Any]) -> dict[str, Any]:
    """Returns an earlier message in the form that Harmony's templates take.

    They expect an assistant's reasoning in `thinking`, and no content beside a tool call.
    """
    text = message.get("content")
    if message.get("role") != "assistant" or not isinstance(text, str):
        return message

    reasoning = message.get("thinking") or message.get("reasoning_content")
    content = text
    if not reasoning:
        reasoning, content = split_tagged_reasoning(text)

    thoughts = [reasoning]
    if message.get("tool_calls"):
        thoughts.append(content)
        content = ""
    thinking = MESSAGE_SEPARATOR.join(str(thought) for thought in thoughts if thought)

    converted = message | {"content": content}
    if thinking:
        converted["thinking"] = thinking
    return converted

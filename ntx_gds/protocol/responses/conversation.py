"""This module converts a flat list of items to neutral messages."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ntx_gds.protocol.request import Message, PastCall, Role
from ntx_gds.protocol.responses.input_items import (
    AgentMessageItem,
    CallItem,
    Item,
    MessageItem,
    ReasoningItem,
    ResultItem,
    ToolsItem,
)
from ntx_gds.protocol.responses.tools import describe_found


@dataclass
class _Turn:
    """Collects the items of one of the assistant's turns."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[PastCall] = field(default_factory=list)

    def to_message(self) -> Message:
        return Message(
            role="assistant",
            content="".join(self.texts),
            reasoning="".join(self.reasoning),
            tool_calls=self.calls,
        )


def to_messages(items: Iterable[Item]) -> list[Message]:
    """Converts items. The assistant's reasoning, text and calls in a row become one message.

    No answer has two messages in a row, so those stay two turns, as they are in the chat API.
    """
    entries: list[Message | _Turn] = []

    def open_turn() -> _Turn:
        if entries and isinstance(entries[-1], _Turn):
            return entries[-1]
        turn = _Turn()
        entries.append(turn)
        return turn

    follows_text = False
    for item in items:
        is_text = False
        if isinstance(item, MessageItem) and item.role == "assistant":
            is_text = True
            if follows_text:
                entries.append(_Turn())
            open_turn().texts.append(item.content)
        elif isinstance(item, ReasoningItem):
            text = item.text
            if text:
                open_turn().reasoning.append(text)
        elif isinstance(item, CallItem):
            open_turn().calls.append(item.to_call())
        else:
            message = _to_message(item)
            if message:
                entries.append(message)
        follows_text = is_text
    return [entry.to_message() if isinstance(entry, _Turn) else entry for entry in entries]


def _to_message(item: Item) -> Message | None:
    """Converts an item that is not the assistant's, if it shows the model anything."""
    if isinstance(item, MessageItem):
        role: Role = "user" if item.role == "user" else "system"
        return Message(role=role, content=item.content)
    if isinstance(item, AgentMessageItem):
        return Message(role="user", content=item.content)
    if isinstance(item, ResultItem):
        return Message(role="tool", content=item.output, tool_call_id=item.call_id)
    if isinstance(item, ToolsItem) and item.call_id:
        return Message(role="tool", content=describe_found(item.tools), tool_call_id=item.call_id)
    if item.type == "compaction":  # Only OpenAI can read it.
        return Message(role="user", content="[The earlier part of this conversation is missing.]")
    return None

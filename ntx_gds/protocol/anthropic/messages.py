"""This module converts Anthropic's system prompt and messages to neutral messages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ntx_gds.protocol.anthropic.blocks import (
    Block,
    Content,
    DocumentBlock,
    MediaBlock,
    SearchResultBlock,
    TextBlock,
    ThinkingBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.request import MAX_MESSAGES, Function, Message, PastCall
from ntx_gds.protocol.validation.fields import Fields

# Claude Code opens its system prompt with this line. It differs between conversations, which would
# then share no prefix.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_ERROR_PREFIX = "Error: "


class MessageFields(Fields):
    """Holds one item of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Content = []
    clear_at: Literal["next_user_message", "never"] = "never"


def to_messages(
    system: Sequence[Block], messages: Sequence[MessageFields], tools: Sequence[Function]
) -> list[Message]:
    """Converts a validated conversation. A reference to one of `tools` becomes its definition."""
    writer = _TextWriter(deferred_tools={tool.name: tool for tool in tools if tool.is_deferred})
    user_indices = [index for index, message in enumerate(messages) if message.role == "user"]
    last_user_index = max(user_indices, default=-1)

    converted = _system_messages(system, "system", writer)
    for index, message in enumerate(messages):
        path = f"messages[{index}].content"
        if message.role == "user":
            converted += _user_messages(message.content, path, writer)
        elif message.role == "assistant":
            _add_assistant_message(converted, _assistant_message(message.content, path, writer))
        elif message.clear_at == "never" or index > last_user_index:
            converted += _system_messages(message.content, path, writer)
        if len(converted) > MAX_MESSAGES:
            raise RequestError(
                f"messages has more than {MAX_MESSAGES} messages and tool results. Send fewer.",
                param="messages",
            )
    return converted


@dataclass(frozen=True)
class _TextWriter:
    """Writes blocks as text. In its methods, `path` is the field that an error names."""

    deferred_tools: dict[str, Function]
    leaves_out_media: bool = False  # Otherwise an image or a PDF is refused.

    def join(self, blocks: Sequence[Block], path: str) -> str:
        """Gives each block that has text a line, as chat completions do with content parts."""
        texts = [self.text(block, f"{path}[{index}]") for index, block in enumerate(blocks)]
        return "\n".join(text for text in texts if text is not None)

    def text(self, block: Block, path: str) -> str | None:
        """Returns None for a block that is no part of its message's text."""
        match block:
            case TextBlock():
                return block.text
            case DocumentBlock(source=source):
                body = self.join(source.data or source.content, f"{path}.source.content")
                return _join_lines(block.title, block.context, body)
            case SearchResultBlock():
                body = self.join(block.content, f"{path}.content")
                return _join_lines(block.title, block.source, body)
            case ToolReferenceBlock():
                return self._announce_tool(block.tool_name)
            case MediaBlock():
                return self._stand_in_for(block, path)
        return None

    def _announce_tool(self, name: str) -> str:
        # Popping it keeps many references to one large tool from making a huge prompt.
        tool = self.deferred_tools.pop(name, None)
        if tool is None:
            return f"Found the tool {name}."
        return f"You can now call this tool: {tool.describe()}"

    def _stand_in_for(self, block: MediaBlock, path: str) -> str:
        if self.leaves_out_media:
            return f"[The {block.type} is left out, because this model reads only text.]"
        raise RequestError(
            f"{path} is a block of type {block.type} that is not text, and the model reads only "
            "text. Remove it, or send its text.",
            param=path,
        )


def _system_messages(blocks: Sequence[Block], path: str, writer: _TextWriter) -> list[Message]:
    text = _BILLING_HEADER.sub("", writer.join(blocks, path))
    return [Message(role="system", content=text)] if text else []


def _user_messages(blocks: Sequence[Block], path: str, writer: _TextWriter) -> list[Message]:
    """Returns a message for each tool result, and then one for any other content."""
    _refuse_misplaced(blocks, ToolUseBlock, path, "an assistant's")
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    if not results:
        return [Message(role="user", content=writer.join(blocks, path))]

    # An agent cannot take back what a tool returned, so a refusal would fail every later turn.
    writer = replace(writer, leaves_out_media=True)
    messages = [_tool_message(result, path, writer) for result in results]
    text = writer.join(blocks, path)
    if text:
        messages.append(Message(role="user", content=text))
    return messages


def _tool_message(result: ToolResultBlock, path: str, writer: _TextWriter) -> Message:
    text = writer.join(result.content, path)
    if result.is_error and not text.startswith(_ERROR_PREFIX):  # Templates have no such flag.
        text = _ERROR_PREFIX + text
    return Message(role="tool", content=text, tool_call_id=result.tool_use_id)


def _assistant_message(blocks: Sequence[Block], path: str, writer: _TextWriter) -> Message:
    """The blocks are pieces of what the model wrote, so nothing is put between them."""
    _refuse_misplaced(blocks, ToolResultBlock, path, "a user's")
    texts = []
    thoughts = []
    calls = []
    for index, block in enumerate(blocks):
        if isinstance(block, ThinkingBlock):
            thoughts.append(block.thinking)
        elif isinstance(block, ToolUseBlock):
            calls.append(PastCall(id=block.id, name=block.name, arguments=block.input))
        else:
            texts.append(writer.text(block, f"{path}[{index}]") or "")
    return Message(
        role="assistant", content="".join(texts), reasoning="".join(thoughts), tool_calls=calls
    )


def _add_assistant_message(messages: list[Message], message: Message) -> None:
    """Appends the message. Adjacent messages of the assistant are one turn."""
    if messages and messages[-1].role == "assistant":
        earlier = messages.pop()
        message = Message(
            role="assistant",
            content=_join_lines(earlier.content, message.content),
            reasoning=_join_lines(earlier.reasoning, message.reasoning),
            tool_calls=[*earlier.tool_calls, *message.tool_calls],
        )
    messages.append(message)


def _refuse_misplaced(blocks: Sequence[Block], kind: type[Block], path: str, owner: str) -> None:
    for index, block in enumerate(blocks):
        if isinstance(block, kind):
            param = f"{path}[{index}]"
            message = f"{param} is a {block.type} block. Move it to {owner} message."
            raise RequestError(message, param=param)


def _join_lines(*texts: str) -> str:
    return "\n".join(text for text in texts if text)

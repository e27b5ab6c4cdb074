"""This module works out where an answer goes on, when it continues the assistant's last message."""

from dataclasses import replace

from ntx_gds.chat.reasoning import THINK_CLOSE, THINK_OPEN, ReplyPart
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.request import ChatRequest, Message


def continued_part(request: ChatRequest) -> ReplyPart | None:
    """Returns the part of the last message that the answer continues, or None for a new turn."""
    if not request.continues:
        return None
    message = continued_message(request)
    return "reasoning" if message.reasoning and not message.content else "content"


def continued_message(request: ChatRequest) -> Message:
    """Returns the message to continue. A `<think>` block that is still open becomes reasoning."""
    message = request.messages[-1]
    if message.role != "assistant":
        raise continuation_error("it is not the assistant's", "End with an assistant's message.")
    if message.tool_calls:
        raise continuation_error("it has tool calls", "Send their results after it.")

    text = message.content.lstrip()
    if text.startswith(THINK_OPEN) and THINK_CLOSE not in text and not message.reasoning:
        # The line break keeps a block that has only just opened from passing for no block.
        reasoning = text.removeprefix(THINK_OPEN).lstrip() or "\n"
        return replace(message, content="", reasoning=reasoning)
    return message


def check_free_to_continue(request: ChatRequest) -> None:
    """Refuses what would make a grammar apply from the middle of the content."""
    options = request.options
    if options.json_schema is not None or options.grammar is not None:
        raise continuation_error(
            "a schema or a grammar applies to a whole answer", "Remove that, or the last message."
        )
    if request.tool_choice.mode == "required":
        raise continuation_error(
            "an answer that must call a tool has no text",
            "Set tool_choice to auto, or remove the last message.",
        )


def continuation_error(cause: str, remedy: str) -> RequestError:
    """Returns the error for a last message that cannot be continued."""
    message = f"The last message cannot be continued, because {cause}. {remedy}"
    return RequestError(message, param="messages")

"""These pydantic models validate the content blocks of a request."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from ntx_gds.protocol.validation.fields import Fields, Items

MAX_BLOCKS = 8192

# Only Anthropic's servers can read or make these blocks, so a history from there goes without them.
_SERVER_BLOCK_TYPES = ("redacted_thinking", "mcp_tool_listing", "fallback")
_SERVER_BLOCK_SUFFIXES = ("_tool_use", "_tool_result")


class Block(Fields):
    """Holds a block of any type. A block with no class of its own is left out of the prompt."""

    type: str


def _parse_block(given: Any) -> Block:
    """Picks the class itself, since a pydantic union would add a step to the path in an error."""
    block = Block.model_validate(given)
    if block.type in _SERVER_BLOCK_TYPES or block.type.endswith(_SERVER_BLOCK_SUFFIXES):
        return block
    if block.type == "document" and not _has_text_source(given):
        return MediaBlock(type="document")
    if block.type not in _BLOCK_CLASSES:
        raise ValueError(f"its type {block.type!r:.40} is not known. Send a block of type text")
    return _BLOCK_CLASSES[block.type].model_validate(given)


def _has_text_source(document: dict[str, Any]) -> bool:
    source = document.get("source")
    return isinstance(source, dict) and source.get("type") in ("text", "content")


def _string_to_blocks(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("it must be a string or a list of blocks")
    return content


Content = Annotated[
    Items[Annotated[Block, PlainValidator(_parse_block)]],
    Field(max_length=MAX_BLOCKS),
    BeforeValidator(_string_to_blocks),
]


class TextBlock(Block):
    """Holds plain text."""

    text: str


class CompactionBlock(TextBlock):
    """Holds the summary that another server wrote of earlier messages."""

    text: str = Field("", alias="content")


class ThinkingBlock(Block):
    """Holds the assistant's reasoning. Its signature is not checked."""

    thinking: str


class ToolUseBlock(Block):
    """Holds a tool call that the assistant made earlier in the conversation."""

    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResultBlock(Block):
    """Holds the result of the call that has the id `tool_use_id`."""

    tool_use_id: str
    content: Content = []
    is_error: bool = False


class ToolReferenceBlock(Block):
    """Names a deferred tool that the client's tool search has found."""

    tool_name: str


class DocumentSource(Fields):
    """Holds a document's text, either as one string or as blocks."""

    data: Content = []
    content: Content = []


class DocumentBlock(Block):
    """Holds a document of plain text."""

    source: DocumentSource
    title: str = ""
    context: str = ""


class SearchResultBlock(Block):
    """Holds a passage that the client found, with its address."""

    source: str
    title: str
    content: Content


class MediaBlock(Block):
    """Stands for something that is not text, such as an image or a PDF."""


_BLOCK_CLASSES: dict[str, type[Block]] = {
    "text": TextBlock,
    "compaction": CompactionBlock,
    "thinking": ThinkingBlock,
    "tool_use": ToolUseBlock,
    "tool_result": ToolResultBlock,
    "tool_reference": ToolReferenceBlock,
    "document": DocumentBlock,
    "search_result": SearchResultBlock,
    "image": MediaBlock,
    "container_upload": MediaBlock,
    "browser_state": MediaBlock,
}

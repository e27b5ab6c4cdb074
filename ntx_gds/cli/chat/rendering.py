"""Renders Markdown and plain text as lines that are safe to print."""

from collections.abc import Iterable

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import ListItem, Markdown, TableElement
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from ntx_gds.cli.output import printable

Line = list[Segment]

# These marks let a part of a block be rendered as it would be inside the whole block. They are
# Unicode noncharacters, which an entity cannot spell, and which `clean_source` replaces.
HIDE_ABOVE = "\ufdd0"  # The line that has this mark is hidden, and so are all before it.
HIDE_BELOW = "\ufdd1"  # The line that has this mark is hidden, and so are all after it.
INVISIBLE = "\ufdd2"  # The parser sees a letter. It is not shown, and nor is a space after it.

_CLEANING_TABLE = str.maketrans(HIDE_ABOVE + HIDE_BELOW + INVISIBLE, "\ufffd" * 3, "\r")
_MAX_NESTING = 12  # Any deeper, the parser and the indentation start to lose text.
_ASSUMED_LIST_LENGTH = 99


class _Parser(MarkdownIt):
    def normalizeLinkText(self, link: str) -> str:
        """Shows a link as it was written, since its %-escapes could spell a mark."""
        return link


# Rich would hide HTML and link definitions, so the parser leaves them as text.
_PARSER = _Parser("commonmark", {"html": False})
_PARSER.enable(["strikethrough", "table"])
_PARSER.disable("reference")


class _FoldedTable(TableElement):
    """Wraps a long cell, where Rich would cut it short."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for renderable in super().__rich_console__(console, options):
            if isinstance(renderable, Table):
                for column in renderable.columns:
                    column.overflow = "fold"
            yield renderable


class _AlignedItem(ListItem):
    """Pads its number to a fixed width, since it is laid out before the list's length is known."""

    def render_number(
        self, console: Console, options: ConsoleOptions, number: int, last_number: int
    ) -> RenderResult:
        return super().render_number(console, options, number, max(number, _ASSUMED_LIST_LENGTH))


class _Markdown(Markdown):
    elements = Markdown.elements | {"table_open": _FoldedTable, "list_item_open": _AlignedItem}


def clean_source(text: str) -> str:
    """Makes a model's text fit to be parsed: it has no marks and no control characters."""
    return printable(text.translate(_CLEANING_TABLE))


def parse(source: list[str]) -> list[Token]:
    """Parses lines of Markdown. A token's `map` is its range of indices in `source`."""
    return _PARSER.parse("".join(f"{line}\n" for line in source))


def render_markdown(console: Console, source: list[str]) -> list[Line]:
    """Renders lines of Markdown, with no blank lines around them. It obeys the marks."""
    lines = _render(console, _to_renderable(source))
    filled = [index for index, line in enumerate(lines) if line]
    if not filled:
        return []
    start = filled[0]
    end = filled[-1] + 1
    for index, line in enumerate(lines):
        text = "".join(segment.text for segment in line)
        if HIDE_ABOVE in text:
            start = index + 1
        if HIDE_BELOW in text:
            end = min(end, index)
    return lines[start:end]


def render_dim(console: Console, text: str) -> list[Line]:
    return _render(console, Text(text, style="dim"))


def _to_renderable(source: list[str]) -> RenderableType:
    tokens = parse(source)
    if any(token.level > _MAX_NESTING for token in tokens):
        return Text(_remove_invisible("\n".join(source)))
    _prepare_tokens(tokens)
    markdown = _Markdown("", hyperlinks=False)
    markdown.parsed = tokens
    return markdown


def _prepare_tokens(tokens: Iterable[Token]) -> None:
    """Escapes control characters again, and keeps newlines and images where they were written."""
    for token in tokens:
        # Models write verse and addresses with single newlines.
        if token.type == "softbreak":
            token.type = "hardbreak"
        # Rich would move an image in front of its block, where a mark could hide it.
        if token.type == "image":
            token.type = "text"
            token.content = f"{token.content} ({token.attrs['src']})"
            token.children = None
        # Entities can spell control characters, which the parser has decoded.
        token.content = printable(_remove_invisible(token.content))
        _prepare_tokens(token.children or ())


def _remove_invisible(text: str) -> str:
    return text.replace(f"{INVISIBLE} ", "").replace(INVISIBLE, "")


def _render(console: Console, renderable: RenderableType) -> list[Line]:
    """Renders to lines that have no padding at their ends, unless it has a colour."""
    lines = console.render_lines(renderable, pad=False)
    for line in lines:
        while line and _is_padding(line[-1]):
            line.pop()
    return lines


def _is_padding(segment: Segment) -> bool:
    has_background = segment.style and segment.style.bgcolor
    return not segment.text.strip() and not has_background

"""Lays out text that is still arriving, as lines that are settled and lines that may yet change."""

from collections.abc import Iterable
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import ListItem, Markdown, TableElement
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from ntx_gds.cli.output import printable

Line = list[Segment]

# Rich would hide HTML and link definitions, so the parser leaves them as text.
_PARSER = MarkdownIt("commonmark", {"html": False})
_PARSER.enable(["strikethrough", "table"])
_PARSER.disable("reference")

_MAX_NESTING = 12  # Any deeper, the parser and the indentation start to lose text.
_ASSUMED_LIST_LENGTH = 99


class Layout(NamedTuple):
    """Each settled line is returned once. The pending lines replace those of the last layout."""

    settled: list[Line]
    pending: list[Line]


class _Block(NamedTuple):
    source: str
    has_gap_after: bool


class DimStream:
    """Lays out reasoning as dim, plain text. A line settles when its newline arrives."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._unfinished_line = ""

    def push(self, text: str, *, final: bool = False) -> Layout:
        """Adds text. With `final`, every line settles."""
        source = self._unfinished_line + printable(text)
        finished = source.split("\n")
        unfinished = finished.pop()
        if final and unfinished:
            finished.append(unfinished)
            unfinished = ""
        self._unfinished_line = unfinished

        settled = []
        for line in finished:
            settled += self._wrap(line)
        pending = self._wrap(unfinished) if unfinished else []
        return Layout(settled, pending)

    def _wrap(self, text: str) -> list[Line]:
        return _render(self._console, Text(text, style="dim"), self._console.width)


class MarkdownStream:
    """Lays out an answer as Markdown.

    A block, or an item of a list, settles when the next has begun. Fenced code settles line by
    line. The open block is the first one that has not wholly settled.
    """

    def __init__(self, console: Console) -> None:
        self._console = console
        self._source = ""  # This starts at the open block, which the other attributes describe.
        self._has_gap_before = False
        self._num_settled_lines = 0
        self._width = console.width

    def push(self, text: str, *, final: bool = False) -> Layout:
        """Adds text. With `final`, every line settles."""
        self._source += printable(text.replace("\r", ""))
        settled: list[Line] = []
        while block := self._pop_finished_block(final):
            lines = self._render_block(block.source)
            settled += lines[self._num_settled_lines :]
            self._has_gap_before = block.has_gap_after
            self._num_settled_lines = 0

        lines = self._render_block(self._source)
        if final:
            settled_end = len(lines)
        else:
            settled_end = max(self._num_settled_lines, self._count_finished_code_lines())
        settled += lines[self._num_settled_lines : settled_end]
        self._num_settled_lines = settled_end
        return Layout(settled, pending=lines[settled_end:])

    def _pop_finished_block(self, final: bool) -> _Block | None:
        """Removes the first block from the source, if a second has begun."""
        lines = self._source.split("\n")
        # A line that is unfinished may still turn out to belong to the block before.
        finished_lines = lines if final else lines[:-1]
        first_start = None
        for token in _PARSER.parse("\n".join(finished_lines)):
            if not token.map or not _starts_block(token):
                continue
            start = token.map[0]
            if first_start is None:
                first_start = start
            elif start > first_start:
                self._source = "\n".join(lines[start:])
                # No blank line goes between the items of a list.
                return _Block("\n".join(lines[:start]), has_gap_after=token.level == 0)
        return None

    def _count_finished_code_lines(self) -> int:
        """Counts the rendered lines that cannot change, which only fenced code has."""
        finished_source = self._source.rpartition("\n")[0]
        tokens = _PARSER.parse(finished_source)
        is_fenced_code = len(tokens) == 1 and tokens[0].type == "fence"
        if not is_fenced_code or not tokens[0].content.strip():
            return 0
        return len(self._render_block(finished_source)) - 1  # The last line is padding.

    def _render_block(self, source: str) -> list[Line]:
        """Renders the open block, with no blank lines around it but for its gap."""
        # Once some lines have settled, the rest must wrap alike even if the terminal is resized.
        if not self._num_settled_lines:
            self._width = self._console.width
        lines = _render(self._console, _parse_markdown(source), self._width)
        filled_indices = [index for index, line in enumerate(lines) if line]
        if not filled_indices:
            return []
        lines = lines[filled_indices[0] : filled_indices[-1] + 1]
        if self._has_gap_before:
            lines.insert(0, [])
        return lines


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


def _starts_block(token: Token) -> bool:
    """Tells whether the token is a top-level block, or an item of a top-level list."""
    if token.type == "list_item_open":
        return token.level == 1
    return token.level == 0


def _parse_markdown(source: str) -> RenderableType:
    tokens = _PARSER.parse(source)
    if any(token.level > _MAX_NESTING for token in tokens):
        return Text(source)
    _prepare_tokens(tokens)
    markdown = _Markdown("", hyperlinks=False)
    markdown.parsed = tokens
    return markdown


def _prepare_tokens(tokens: Iterable[Token]) -> None:
    """Escapes control characters again, and keeps single newlines, in place."""
    for token in tokens:
        # Entities and %-escapes can spell control characters, which the parser has decoded.
        token.content = printable(token.content)
        # Models write verse and addresses with single newlines.
        if token.type == "softbreak":
            token.type = "hardbreak"
        _prepare_tokens(token.children or ())


def _render(console: Console, renderable: RenderableType, width: int) -> list[Line]:
    """Renders to lines that have no invisible padding at their ends."""
    options = console.options.update(width=width)
    lines = console.render_lines(renderable, options, pad=False)
    for line in lines:
        while line and _is_invisible(line[-1]):
            line.pop()
    return lines


def _is_invisible(segment: Segment) -> bool:
    has_background = segment.style and segment.style.bgcolor
    return not segment.text.strip() and not has_background

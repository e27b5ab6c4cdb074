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

# Rich would hide HTML and link definitions, so they are left as text.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["strikethrough", "table"])
    .disable("reference")
)
_DEEPEST = 12  # further in, the parser and the indentation start to lose text


class Layout(NamedTuple):
    settled: list[Line]  # given once
    open: list[Line]


class DimStream:
    def __init__(self, console: Console) -> None:
        self._console, self._source = console, ""

    def push(self, text: str, *, final: bool = False) -> Layout:
        *whole, rest = (self._source + printable(text)).split("\n")
        if final and rest:
            whole, rest = [*whole, rest], ""
        self._source = rest
        return Layout(self._lines(whole), self._lines([rest] if rest else []))

    def _lines(self, texts: list[str]) -> list[Line]:
        return [
            line
            for text in texts
            for line in _render(self._console, Text(text, "dim"), self._console.width)
        ]


class MarkdownStream:
    """A block, or an item of a list, settles when the next has begun. Fenced code settles line by line."""

    def __init__(self, console: Console) -> None:
        self._console, self._source = console, ""
        self._gap = False  # whether a blank line goes above the open block
        self._given, self._width = (
            0,
            console.width,
        )  # lines of the open block that are settled, and their width

    def push(self, text: str, *, final: bool = False) -> Layout:
        self._source += printable(text.replace("\r", ""))
        settled: list[Line] = []
        while block := self._cut_block(final):
            source, gap = block
            settled += self._lines(source)[self._given :]
            self._gap, self._given = gap, 0
        lines = self._lines(self._source)
        end = len(lines) if final else max(self._given, self._fixed_lines())
        settled += lines[self._given : end]
        self._given = end
        return Layout(settled, lines[end:])

    def _cut_block(self, final: bool) -> tuple[str, bool] | None:
        """The first block, if a second has begun, and whether a gap follows it."""
        lines = self._source.split("\n")
        # A line that is unfinished may still turn out to belong to the block before.
        tokens = _PARSER.parse("\n".join(lines if final else lines[:-1]))
        starts = [
            (t.map[0], t.level == 0)
            for t in tokens
            if t.map and t.level == (t.type == "list_item_open")
        ]
        for line, gap in starts:
            if line > starts[0][0]:
                self._source = "\n".join(lines[line:])
                return "\n".join(lines[:line]), gap
        return None

    def _fixed_lines(self) -> int:
        whole = self._source.rpartition("\n")[0]
        if [(token.type, bool(token.content.strip())) for token in _PARSER.parse(whole)] != [
            ("fence", True)
        ]:
            return 0
        return len(self._lines(whole)) - 1  # the last is padding

    def _lines(self, source: str) -> list[Line]:
        if not self._given:
            self._width = self._console.width
        lines = _render(self._console, _markdown(source), self._width)
        filled = [number for number, line in enumerate(lines) if line]
        return [[]] * self._gap + lines[filled[0] : filled[-1] + 1] if filled else []


class _FoldedTable(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _AlignedItem(ListItem):
    def render_number(
        self, console: Console, options: ConsoleOptions, number: int, last_number: int
    ) -> RenderResult:
        """An item is laid out before the list's length is known."""
        return super().render_number(console, options, number, max(number, 99))


class _Markdown(Markdown):
    elements = Markdown.elements | {"table_open": _FoldedTable, "list_item_open": _AlignedItem}


def _markdown(source: str) -> RenderableType:
    tokens = _PARSER.parse(source)
    if any(token.level > _DEEPEST for token in tokens):
        return Text(source)
    _keep_as_text(tokens)
    markdown = _Markdown("", hyperlinks=False)
    markdown.parsed = tokens
    return markdown


def _keep_as_text(tokens: Iterable[Token]) -> None:
    """Entities and %-escapes can spell control characters, which the parser has now decoded."""
    for token in tokens:
        token.content = printable(token.content)
        if token.type == "softbreak":  # models write verse and addresses with single newlines
            token.type = "hardbreak"
        _keep_as_text(token.children or ())


def _render(console: Console, renderable: RenderableType, width: int) -> list[Line]:
    return [
        _trimmed(line)
        for line in console.render_lines(renderable, console.options.update(width=width), pad=False)
    ]


def _trimmed(line: Line) -> Line:
    while line and not line[-1].text.strip() and not (line[-1].style and line[-1].style.bgcolor):
        line.pop()
    return line

"""Lays out text that is still arriving, as lines that are settled and lines that may yet change.

Only the text that has not settled is laid out again, and cuts.py keeps that short. So the work
for a piece of text does not grow with the length of its line, its block or the answer.
"""

from typing import NamedTuple

from markdown_it.token import Token
from rich.console import Console

from ntx_gds.cli.chat.cuts import MAX_LINE_CHARS, cut_before_last_line, cut_line, find_wrap
from ntx_gds.cli.chat.rendering import Line, clean_source, parse, render_dim, render_markdown
from ntx_gds.cli.output import printable


class Layout(NamedTuple):
    """Each settled line is returned once. The pending lines replace those of the last layout."""

    settled: list[Line]
    pending: list[Line]


class DimStream:
    """Lays out reasoning as dim, plain text. A line settles when its newline arrives."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._unfinished_line = ""

    def push(self, text: str, *, final: bool = False) -> Layout:
        """Adds text. With `final`, every line settles."""
        lines = []
        for line in (self._unfinished_line + printable(text)).split("\n"):
            while len(line) > MAX_LINE_CHARS:
                position = find_wrap(line, self._count_rows, self._console.width)
                lines.append(line[:position])
                line = line[position:]
            lines.append(line)
        self._unfinished_line = "" if final and lines[-1] else lines.pop()

        settled = []
        for line in lines:
            settled += self._render(line)
        pending = self._render(self._unfinished_line) if self._unfinished_line else []
        return Layout(settled, pending)

    def _render(self, text: str) -> list[Line]:
        return render_dim(self._console, text)

    def _count_rows(self, text: str) -> int:
        return len(self._render(text))


class MarkdownStream:
    """Lays out an answer as Markdown.

    A block, or an item of a list, settles when the next has begun. A long one settles in parts.
    """

    def __init__(self, console: Console) -> None:
        self._console = console
        self._source: list[str] = []  # These lines are finished, but have not settled.
        self._unfinished_line = ""  # It may still turn out to belong to the block before.
        self._has_gap_before = False
        self._settled: list[Line] = []

    def push(self, text: str, *, final: bool = False) -> Layout:
        """Adds text. With `final`, every line settles."""
        self._settled = []
        *finished, unfinished = (self._unfinished_line + clean_source(text)).split("\n")
        for line in finished:
            self._add_line(self._shorten(line))
        self._unfinished_line = self._shorten(unfinished)

        if final:
            self._add_line(self._unfinished_line)
            self._unfinished_line = ""
            self._settle(self._source, rest=[])
        pending = self._render([*self._source, self._unfinished_line])
        return Layout(self._settled, pending)

    def _shorten(self, line: str) -> str:
        """Adds the start of a long line as lines of their own, and returns the rest."""
        while len(line) > MAX_LINE_CHARS:
            head, line = cut_line(self._console, self._source, line)
            self._add_line(head)
        return line

    def _add_line(self, line: str) -> None:
        self._source.append(line)
        while block := _second_block(self._source):
            assert block.map
            start = block.map[0]
            self._settle(self._source[:start], rest=self._source[start:])
            # No blank line goes between the items of a list.
            self._has_gap_before = block.level == 0

        cut = cut_before_last_line(self._console, self._source)
        if cut:
            self._settle(cut.head, rest=cut.tail)

    def _settle(self, source: list[str], rest: list[str]) -> None:
        self._settled += self._render(source)
        self._has_gap_before = False
        self._source = rest

    def _render(self, source: list[str]) -> list[Line]:
        lines = render_markdown(self._console, source)
        if lines and self._has_gap_before:
            lines.insert(0, [])
        return lines


def _second_block(source: list[str]) -> Token | None:
    """Returns the token that opens the second block, if one has begun."""
    first_start = None
    for token in parse(source):
        if not token.map or not _starts_block(token):
            continue
        if first_start is None:
            first_start = token.map[0]
        elif token.map[0] > first_start:
            return token
    return None


def _starts_block(token: Token) -> bool:
    """Tells whether the token is a top-level block, or an item of a top-level list."""
    if token.type == "list_item_open":
        return token.level == 1
    return token.level == 0

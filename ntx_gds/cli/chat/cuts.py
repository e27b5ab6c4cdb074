"""Cuts a long block of Markdown into parts, and a long line into lines, to be rendered apart.

Rich renders a block only as a whole, so the work for each token would grow with the block. A part
that follows a cut starts with a few made-up lines, which reopen the lists, quotes, fence or table
around it. A mark hides them. With `^` for that mark, a cut before `y = 2` gives:

    source          head            tail
    1. Run this:    1. Run this:    1. ### ^
       ```py           ```py           ```py
       x = 1           x = 1           ^
       y = 2                           y = 2

A *leaf* is, as in CommonMark, a block that holds text and no other blocks.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from markdown_it.token import Token
from rich.cells import cell_len
from rich.console import Console

from ntx_gds.cli.chat.rendering import HIDE_ABOVE, HIDE_BELOW, INVISIBLE, parse, render_markdown

# A part is cut from the first size on if the cut does not show, and at the second size anyhow.
_MIN_PART_LINES = 8
_MAX_PART_LINES = 40
_MIN_PART_CHARS = 1000
_MAX_PART_CHARS = 4000

# A line that grows past the second length is cut between the two.
_MIN_LINE_CHARS = 1000
MAX_LINE_CHARS = 1400

_MAX_WORD_CHARS = 40
_CONTAINER_TYPES = ("blockquote_open", "list_item_open")
_LEAF_TYPES = ("paragraph_open", "heading_open", "fence", "code_block", "table_open")
_CONTAINER_MARKERS = re.compile(r"(?:[ \t>]|(?:[-+*]|\d{1,9}[.)])(?=[ \t]|$))*")
_CELL_SEPARATOR = re.compile(r"(?<!\\)\|")
_INLINE_OPENER = re.compile(r"[*`]")


class Cut(NamedTuple):
    """The head is complete. The tail is the reopening lines, and then the source's last line."""

    head: list[str]
    tail: list[str]


def cut_before_last_line(console: Console, source: list[str]) -> Cut | None:
    """Cuts the block, if it is long enough and this is a good place."""
    text_lines = [line for line in source[:-1] if HIDE_ABOVE not in line]
    num_chars = sum(len(line) for line in text_lines)
    if len(text_lines) < _MIN_PART_LINES and num_chars < _MIN_PART_CHARS:
        return None

    tokens = parse(source)
    cut = _make_cut(source, tokens)
    is_overdue = len(text_lines) >= _MAX_PART_LINES or num_chars >= _MAX_PART_CHARS
    if cut is None or is_overdue:
        return cut
    if _may_yet_change(source, tokens):
        return None
    # A cut shows, for example, in the colours of a string that spans several lines.
    apart = render_markdown(console, cut.head) + render_markdown(console, cut.tail)
    return cut if apart == render_markdown(console, source) else None


def cut_line(console: Console, earlier_source: list[str], line: str) -> tuple[str, str]:
    """Makes two lines of one that is longer than MAX_LINE_CHARS. Both stay in its block."""
    source = [*earlier_source, line[:_MIN_LINE_CHARS]]
    tokens = parse(source)
    cut = _make_cut(source, tokens)
    context = cut.tail[:-1] if cut else earlier_source  # The shorter is quicker to render.

    def count_rows(text: str) -> int:
        return len(render_markdown(console, [*context, text]))

    position = find_wrap(line, count_rows, console.width)
    head = line[:position]
    leaf = _last_leaf(tokens)
    indent = _indent_of(source[_first_index(leaf)]) if leaf else ""
    if leaf and leaf.type == "table_open":
        row = head.lstrip(" \t>").removeprefix("|")
        num_earlier_cells = len(_CELL_SEPARATOR.findall(row))
        indent += "| " * (num_earlier_cells + 1)
    # The marks keep the characters beside the cut from being read as syntax, such as a bullet.
    return head + INVISIBLE, f"{indent}{INVISIBLE} {line[position:]}"


def find_wrap(line: str, count_rows: Callable[[str], int], width: int) -> int:
    """Returns a position in a long line at which the screen starts a new row anyway."""

    def rows_up_to(end: int) -> int:
        return count_rows(line[:end])

    ends = range(_MIN_LINE_CHARS, min(_MIN_LINE_CHARS + width + 2, MAX_LINE_CHARS))
    num_fitting = bisect_right(ends, rows_up_to(ends[0]), lo=1, key=rows_up_to)
    first_overflowing = ends[num_fitting - 1]
    space = line.rfind(" ", first_overflowing - _MAX_WORD_CHARS, first_overflowing)
    return first_overflowing if space < 0 else space + 1


def _make_cut(source: list[str], tokens: list[Token]) -> Cut | None:
    """Returns None if the last line is what makes the one before it a heading or a header."""
    last_index = len(source) - 1
    reopening = {}  # Several blocks can start on one line, so this maps its index to its stand-in.
    for token in tokens:
        if token.type in _CONTAINER_TYPES and _continues_at(token, last_index):
            markers = _markers_of(source[_first_index(token)])
            # Unlike a paragraph, a heading takes in nothing of the next line.
            reopening[_first_index(token)] = f"{markers}### {HIDE_ABOVE}"

    head = source[:-1]
    leaf = _last_leaf(tokens)
    if not leaf or not _continues_at(leaf, last_index):
        opening_lines = list(reopening.values()) or [f"### {HIDE_ABOVE}"]
        return Cut(head, [*opening_lines, source[-1]])

    leaf_index = _first_index(leaf)
    is_table = leaf.type == "table_open"
    if leaf.type == "heading_open" or (is_table and last_index == leaf_index + 1):
        return None
    reopening.pop(leaf_index, None)
    markers = _markers_of(source[leaf_index])
    indent = _indent_of(source[leaf_index])
    if is_table:
        header = markers + _header_of_same_widths(tokens[tokens.index(leaf) :])
        leaf_lines = [header, source[leaf_index + 1], f"{indent}|{HIDE_ABOVE}|"]
    elif leaf.type == "fence":
        leaf_lines = [source[leaf_index], indent + HIDE_ABOVE]
    else:
        leaf_lines = [markers + HIDE_ABOVE]
    # The head's mark hides what would end the leaf, such as the padding under code.
    return Cut([*head, indent + HIDE_BELOW], [*reopening.values(), *leaf_lines, source[-1]])


def _may_yet_change(source: list[str], tokens: list[Token]) -> bool:
    """Tells whether later lines could reveal a cut here that does not show so far."""
    if not source[-1].strip(" \t>"):
        return True  # A blank line looks alike in any context.
    leaf = _last_leaf(tokens)
    if not leaf or not _continues_at(leaf, len(source) - 1):
        return False
    if leaf.type == "paragraph_open":  # Emphasis or code may be waiting for its end.
        spans = tokens[tokens.index(leaf) + 1].children or []
        return any(span.type == "text" and _INLINE_OPENER.search(span.content) for span in spans)
    return leaf.type == "table_open"  # A later row may widen a column.


def _header_of_same_widths(table_tokens: list[Token]) -> str:
    """Makes a header of marks, which keeps each column at least as wide as it is in the table."""
    num_columns = sum(token.type == "th_open" for token in table_tokens)
    cells = [token for token in table_tokens if token.type == "inline"]
    widths = [max(map(_cell_width, cells[column::num_columns])) for column in range(num_columns)]
    return "|" + "".join(f"{HIDE_ABOVE * width}|" for width in widths)


def _cell_width(cell: Token) -> int:
    width = 0
    for span in cell.children or ():
        width += cell_len(span.content)
        if span.type == "link_open":
            width += cell_len(f" ({span.attrs['href']})")
    return width


def _last_leaf(tokens: list[Token]) -> Token | None:
    leaves = [token for token in tokens if token.type in _LEAF_TYPES]
    return leaves[-1] if leaves else None


def _first_index(block: Token) -> int:
    assert block.map
    return block.map[0]


def _continues_at(block: Token, index: int) -> bool:
    """Tells whether the block has this line, and began on an earlier one."""
    assert block.map
    start, end = block.map
    return start < index < end


def _markers_of(line: str) -> str:
    """Returns the indentation, bullets, numbers and quote signs with which the line starts."""
    match = _CONTAINER_MARKERS.match(line)
    assert match
    markers = match.group()
    is_empty_item = markers and not markers.endswith((" ", "\t", ">"))
    return f"{markers} " if is_empty_item else markers


def _indent_of(line: str) -> str:
    """Returns the start that a later line needs, to stay in this line's containers."""
    return re.sub(r"[^\t>]", " ", _markers_of(line))

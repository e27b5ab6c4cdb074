"""A long block streams with bounded work for each piece, and ends up looking like the whole."""

import io
import re
from itertools import pairwise

import pytest
from markdown_it import MarkdownIt
from rich.console import Console
from rich.markdown import Markdown
from rich.text import Text

from ntx_gds.cli.chat.markdown import DimStream, MarkdownStream

WIDTH = 72
LONG_LINES = 300


def repeat(template, count):
    return "".join(template.replace("N", f"{number:04}") for number in range(count))


def fence(code, indent=""):
    lines = ["```python", *code.splitlines(), "```"]
    return "".join(f"{indent}{line}\n" for line in lines)


CODE = "value_N = compute(value)  # step\n\n"
FUNCTION = 'def f_N():\n    """Says\n\n    if not x\n    or y.\n    """\n    return 1\n\n\n'

# Each makes one block of about so many lines.
BLOCKS = {
    "code": lambda size: fence(repeat(CODE, size // 2)),
    "code with docstrings": lambda size: fence(repeat(FUNCTION, size // 9)),
    "code in an item": lambda size: "1. Run:\n" + fence(repeat(CODE, size // 2), "   "),
    "indented code": lambda size: repeat("    value_N = 1\n", size),
    "one line of code": lambda size: fence(repeat("call_a_long_function(value_N); ", size)),
    "list": lambda size: repeat("- item **N**\n", size),
    "nested list": lambda size: "- top\n" + repeat("  - item N\n    - inner\n", size // 2),
    "quote": lambda size: repeat("> Verse *N*\n>\n", size // 2),
    "table": lambda size: "| a wide name | n |\n|---|--:|\n" + repeat("| `row` | N |\n", size),
    "lines": lambda size: repeat("Verse *N*\\\n", size) + "End\n",
    "paragraph": lambda size: repeat("Sentence N - or # 1. has words. ", size) + "\n",
    "no spaces": lambda size: repeat("天气很好N，", size * 3) + "\n",
    "blank lines": lambda size: "Start" + "\n" * size,
}
# Their parts cannot look exactly like the whole.
RAGGED_BLOCKS = {
    "widening table": lambda size: "| a | b |\n|-|-|\n" + repeat("| x | N |\n", size) + "|long|y|",
    "one long cell": lambda size: "| a | b |\n|-|-|\n| x | " + repeat("a word N ", size * 3) + "|",
    "open emphasis": lambda size: "*" + repeat("Sentence N has a few words. ", size),
    "open string": lambda size: fence('"""\n' + repeat(CODE, size // 2)),
}
ALL_BLOCKS = BLOCKS | RAGGED_BLOCKS


def make_console():
    return Console(file=io.StringIO(), width=WIDTH, force_terminal=True)


def cells_of(lines):
    """Returns each character with its style, but for the blanks around the text."""
    rows = []
    for line in lines:
        row = [(char, segment.style or None) for segment in line for char in segment.text]
        while row and row[-1][0] == " " and not (row[-1][1] and row[-1][1].bgcolor):
            row.pop()
        rows.append(row)
    filled = [index for index, row in enumerate(rows) if row]
    return rows[filled[0] : filled[-1] + 1]


def pieces_of(text, count):
    ends = [len(text) * index // count for index in range(count + 1)]
    return [text[start:end] for start, end in pairwise(ends)]


def stream(text, stream_class=MarkdownStream):
    """Returns the lines that the text leaves on the screen."""
    view = stream_class(make_console())
    settled = []
    for piece in pieces_of(text, 5):
        settled += view.push(piece).settled
    return settled + view.push("", final=True).settled


@pytest.fixture
def sizes(monkeypatch):
    """Records the size of each text that is parsed, and of each plain text that is wrapped."""
    sizes = []
    parse = MarkdownIt.parse
    wrap = Text.wrap

    def recording_parse(parser, source):
        sizes.append(len(source))
        return parse(parser, source)

    def recording_wrap(text, *arguments, **options):
        sizes.append(len(text))
        return wrap(text, *arguments, **options)

    monkeypatch.setattr(MarkdownIt, "parse", recording_parse)
    monkeypatch.setattr(Text, "wrap", recording_wrap)
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "stream_class"),
    [(kind, MarkdownStream) for kind in ALL_BLOCKS] + [("paragraph", DimStream)],
)
def test_the_work_for_a_piece_does_not_grow_with_the_block(sizes, kind, stream_class):
    view = stream_class(make_console())
    work = []
    for piece in pieces_of(ALL_BLOCKS[kind](LONG_LINES), 24):
        sizes.clear()
        view.push(piece)
        work.append(sum(sizes))

    # Work in proportion to the block's length would make the second half cost three times as much.
    assert sum(work[12:]) < 1.7 * sum(work[:12])


@pytest.mark.parametrize("kind", BLOCKS)
def test_the_screen_is_what_rich_makes_of_the_whole_block(kind):
    text = BLOCKS[kind](100)
    if kind == "code in an item":
        text = text.replace("1. ", "-  ")  # Our numbers have a wider margin than Rich's.
    whole = make_console().render_lines(Markdown(text), pad=False)
    assert cells_of(stream(text)) == cells_of(whole)


def test_long_reasoning_wraps_as_the_whole_would():
    text = BLOCKS["paragraph"](100).strip()
    whole = make_console().render_lines(Text(text, style="dim"), pad=False)
    assert cells_of(stream(text, DimStream)) == cells_of(whole)


@pytest.mark.parametrize("kind", RAGGED_BLOCKS)
def test_a_cut_that_shows_keeps_every_word(kind):
    text = RAGGED_BLOCKS[kind](180)
    lines = ["".join(segment.text for segment in line) for line in stream(text)]
    words = re.findall(r"\w+", text.replace("```python", ""))
    assert re.findall(r"\w+", "\n".join(lines)) == words

"""However an answer is cut into pieces, the same lines settle, and they are safe to print."""

import io
import random
import re
from itertools import pairwise

import pytest
from rich.cells import cell_len
from rich.console import Console

from ntx_gds.cli.chat import cuts
from ntx_gds.cli.chat.markdown import DimStream, MarkdownStream
from ntx_gds.cli.chat.rendering import HIDE_ABOVE, HIDE_BELOW, INVISIBLE
from ntx_gds.cli.output import printable

WHITESPACE = ["\n", "\n", "\n\n", "\n\n", " ", "  ", "    ", "\t", "\r\n"]
MARKERS = ["- ", "1. ", "12. ", "> ", "## ", "---", "===", "**"]
CODE = ["`", "```", "```py\n", "\n```\n", "~~~"]
CONTENT = ["| a | b |\n", "|---|---|\n", "<p>", "[x]: ", "![i](u)", "天气", "long " * 9]
CONTROLS = ["\x1b[2J", "\x9b", "&#27;", "&#13;", "&#12;", "&#x202e;"]
LINKS_WITH_CONTROLS = ["<http://a/%1B%0D%C2%9B>", "[a](http://b/&#27;\x07)"]
FRAGMENTS = WHITESPACE + MARKERS + CODE + CONTENT + CONTROLS + LINKS_WITH_CONTROLS
WIDTH = 40


def text_of(line):
    return "".join(segment.text for segment in line)


def assert_safe_to_print(line):
    text = text_of(line)
    assert text == printable(text)
    assert "\n" not in text
    assert cell_len(text) <= WIDTH
    for segment in line:
        assert not segment.control
        assert not (segment.style and segment.style.link)


def settle(pieces, stream_class=MarkdownStream):
    """Pushes the pieces and checks every layout. Returns the texts of the settled lines."""
    stream = stream_class(Console(file=io.StringIO(), width=WIDTH, force_terminal=True))
    layouts = [stream.push(piece) for piece in pieces]
    layouts.append(stream.push("", final=True))
    settled = []
    for layout in layouts:
        for line in layout.settled + layout.pending:
            assert_safe_to_print(line)
        settled += [text_of(line).rstrip() for line in layout.settled]
    return settled


@pytest.mark.parametrize("stream_class", [MarkdownStream, DimStream])
def test_streamed_equals_whole(stream_class):
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randrange(25)))
        ends = sorted(rng.choices(range(len(text) + 1), k=12))
        pieces = [text[start:end] for start, end in pairwise([0, *ends, len(text)])]
        streamed = "\n".join(settle(pieces, stream_class))
        whole = "\n".join(settle([text], stream_class))
        assert streamed.rstrip() == whole.rstrip(), pieces


@pytest.mark.parametrize(
    "text",
    [
        "<div>\nQQ\n</div>\n\nUse <QQ> here",
        "[QQ]: http://QQ",
        "> " * 30 + "QQ",
        "".join(f"{'  ' * depth}- QQ\n" for depth in range(20)),
        f"| a | b |\n|---|---|\n| {'Q' * 60} | x |",
        f"```\n{'Q' * 100}",
        "[QQ](http://QQ)",
        f"QQ\n{HIDE_ABOVE} &#xfdd0; <http://a/%EF%B7%90>\n{HIDE_BELOW}\nQQ",
    ],
    ids=range(8),
)
def test_no_text_is_lost(text):
    pieces = re.findall(r"(?s).{1,5}", text)
    assert "".join(settle(pieces)).count("Q") == text.count("Q")


def test_blocks_are_spaced_and_lines_kept():
    text = "Roses\nViolets\n\n1. a\n2. b\n   - c\n\nEnd"
    assert settle(text) == ["Roses", "Violets", "", "  1 a", "  2 b", "     • c", "", "End"]


def test_no_cut_loses_or_repeats_a_word(monkeypatch):
    monkeypatch.setattr(cuts, "_MIN_PART_LINES", 1)
    monkeypatch.setattr(cuts, "_MAX_PART_LINES", 2)
    starts = ["", "", "", "  ", "   ", "    ", "- ", "7. ", "> ", "> - ", "-\t"]
    bodies = ["W", "W", "*W", "W*", "`W", "W\\", "![W](u)", "# W", "| W |", "| W |\n|---|"]
    bodies += ["", "", "```", "```", "===", "---"]
    rng = random.Random(0)
    for _ in range(80):
        lines = [rng.choice(starts) + rng.choice(bodies) for _ in range(10)]
        text = "\n".join(line.replace("W", f"w{index}") for index, line in enumerate(lines))
        shown = "\n".join(settle([text]))
        assert re.findall(r"w\d", shown) == re.findall(r"w\d", text), text
        assert not {HIDE_ABOVE, HIDE_BELOW, INVISIBLE} & set(shown), text

"""However an answer is cut into pieces, the same lines settle, and they are safe to print."""

import io
import random
import re

import pytest
from rich.cells import cell_len
from rich.console import Console

from ntx_gds.cli.chat.markdown import DimStream, MarkdownStream
from ntx_gds.cli.output import printable

PARTS = [
    *(
        "\n",
        "\n",
        "\n\n",
        "\n\n",
        " ",
        "  ",
        "    ",
        "\t",
        "\r\n",
        "- ",
        "1. ",
        "12. ",
        "> ",
        "## ",
        "---",
        "===",
    ),
    "**",
    *(
        "`",
        "```",
        "```py\n",
        "\n```\n",
        "~~~",
        "| a | b |\n",
        "|---|---|\n",
        "<p>",
        "[x]: ",
        "![i](u)",
        "天气",
    ),
    "long " * 9,
    *(
        "\x1b[2J",
        "\x9b",
        "&#27;",
        "&#13;",
        "&#12;",
        "&#x202e;",
        "<http://a/%1B%0D%C2%9B>",
        "[a](http://b/&#27;\x07)",
    ),
]


def settle(pieces, kind=MarkdownStream, width=40):
    stream, lines = kind(Console(file=io.StringIO(), width=width, force_terminal=True)), []
    for piece, final in (*((piece, False) for piece in pieces), ("", True)):
        layout = stream.push(piece, final=final)
        for line in layout.settled + layout.pending:
            text = "".join(segment.text for segment in line)
            assert text == printable(text) and "\n" not in text and cell_len(text) <= width
            assert not any(
                segment.control or (segment.style and segment.style.link) for segment in line
            )
        lines += ["".join(segment.text for segment in line).rstrip() for line in layout.settled]
    return lines


@pytest.mark.parametrize("kind", [MarkdownStream, DimStream])
def test_streamed_equals_whole(kind):
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(PARTS, k=rng.randrange(25)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=12))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert (
            "\n".join(settle(pieces, kind)).rstrip() == "\n".join(settle([text], kind)).rstrip()
        ), pieces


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
    ],
    ids=range(7),
)
def test_no_text_is_lost(text):
    assert "".join(settle(re.findall(r"(?s).{1,5}", text))).count("Q") == text.count("Q")


def test_blocks_are_spaced_and_lines_kept():
    text = "Roses\nViolets\n\n1. a\n2. b\n   - c\n\nEnd"
    assert settle(text) == ["Roses", "Violets", "", "  1 a", "  2 b", "     • c", "", "End"]

"""These properties hold for the tool calls of every style, whatever the model writes."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.chat.harmony import MARKERS
from ntx_gds.protocol.tools.json_repair import repair_json
from tests.support.call_parsing import STYLES, TOOLS, label_harmony, parse, summarize
from tests.support.chat_models import cut_at, user
from tests.support.tool_call_families import write_calls

each_style = pytest.mark.parametrize("style", STYLES)

_PIECE = re.compile(r"(?s)<[^<>]*>|\[[A-Z_]+]|\w+|.")
_WORDS = [
    "a",
    " ",
    "\n",
    "<",
    '"',
    "\\",
    "}",
    "天",
    "</think> ",
    "</tool_call> x",
    "</parameter> x",
]
_STRINGS = st.lists(st.sampled_from([*_WORDS, "</arg_value> x"]), max_size=5).map("".join)
_WRITE_ARGUMENTS = st.fixed_dictionaries(
    {"text": _STRINGS}, optional={"path": _STRINGS, "lines": st.lists(st.integers(), max_size=2)}
)
_CALL = st.tuples(st.just("write"), _WRITE_ARGUMENTS) | st.just(("ping", {}))
CALLS = st.lists(_CALL, min_size=1, max_size=3)


def quickly(max_examples):
    return settings(max_examples=max_examples, derandomize=True, deadline=None, database=None)


def noise(style):
    tags = MARKERS if style == "harmony" else STYLES[style].delimiters
    others = ["<think>", "</think>", "```", "`", "write", "Ok.", *'\n {}[],"\\<']
    return st.sampled_from([tag for tag in tags if tag] + others)


@st.composite
def slipped_texts(draw, style):
    """Draws calls among text, from which a few tags or words are dropped, or to which added."""
    start = draw(st.sampled_from(["", "Ok.\n", "Use ", "<think>Hm.\n", "<think>Hm.</think>"]))
    pieces = _PIECE.findall(start + write_calls(style, draw(CALLS)))
    for _ in range(draw(st.integers(0, 3))):
        index = draw(st.integers(0, len(pieces)))
        pieces[index : index + draw(st.integers(0, 1))] = draw(st.lists(noise(style), max_size=1))
    return "".join(pieces)


def any_texts(style):
    fragments = st.lists(noise(style) | slipped_texts(style), max_size=6).map("".join)
    return slipped_texts(style) | fragments


def parser_text(family, style, text):
    return label_harmony(family(style).tokenizer, text) if style == "harmony" else text


def exactly(parts):
    return [(part.kind, part.name, part.text, part.is_whole) for part in parts]


@each_style
@quickly(60)
@given(data=st.data(), ended_turn=st.booleans())
def test_any_cutting_gives_the_same_parts(family, style, data, ended_turn):
    """`parse` also checks that arguments are a JSON object if, and only if, the call is whole."""
    text = parser_text(family, style, data.draw(any_texts(style)))
    positions = data.draw(st.lists(st.integers(0, len(text)), max_size=8))
    whole = exactly(parse(style, [text], ended_turn=ended_turn))
    for pieces in (cut_at(text, positions), list(text)):
        assert exactly(parse(style, pieces, ended_turn=ended_turn)) == whole

    has_calls = any(kind == "call" for kind, *_ in whole)
    if not has_calls and style != "harmony" and "<think>" not in text:
        assert "".join(part_text for _, _, part_text, _ in whole) == text


@each_style
@quickly(25)
@given(calls=CALLS)
def test_well_formed_calls_are_returned_as_they_are(family, style, calls):
    assert summarize(parse(style, [parser_text(family, style, write_calls(style, calls))])) == calls


@each_style
@quickly(4)
@given(calls=CALLS, stop_length=st.integers(0, 12))
def test_no_prefix_has_a_call_that_only_looks_whole(family, style, calls, stop_length):
    text = parser_text(family, style, write_calls(style, calls))
    for end in range(len(text)):
        stop_string = text[end : end + stop_length]
        parts = parse(style, [text[:end]], ended_turn=False, stop_string=stop_string)
        whole_calls = summarize(part for part in parts if part.kind == "call" and part.is_whole)
        assert whole_calls == calls[: len(whole_calls)]


@each_style
@quickly(8)
@given(data=st.data(), max_tokens=st.integers(1, 200))
def test_any_answer_can_be_sent_back(family, style, data, max_tokens):
    model = family(style)
    text = data.draw(slipped_texts(style))
    message = model.says(text, tools=TOOLS, max_tokens=max_tokens)["message"]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Done."}
        for call in message.get("tool_calls", [])
    ]
    assert "Go on." in model.prompt(
        messages=[*user(), message, *results, *user("Go on.")], tools=TOOLS
    )


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text()
_JSON = st.recursive(_SCALARS, lambda items: st.lists(items) | st.dictionaries(st.text(), items))


@quickly(60)
@given(value=_JSON, indent=st.sampled_from([None, 2]), ensure_ascii=st.booleans())
def test_valid_json_is_not_changed_by_repair(value, indent, ensure_ascii):
    text = json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)
    assert repair_json(text) == text

"""These helpers drive the output parser on text, in each style of tool call, without a model."""

import json
from functools import cache

from ntx_gds.chat.harmony import MARKERS, HarmonySplitter, HarmonyStream
from ntx_gds.chat.reasoning import ReasoningSplitter
from ntx_gds.protocol.answers.output_parser import OutputParser
from ntx_gds.protocol.events import PartEnded, PartGrew, PartStarted
from ntx_gds.protocol.request import Function
from ntx_gds.protocol.tools import formats
from ntx_gds.protocol.tools.tool_choice import ToolConfig

STYLES = {
    "hermes": formats.HERMES,
    "llama": formats.LLAMA,
    "granite": formats.GRANITE,
    "qwen": formats.QWEN_XML,
    "glm-4.5": formats.GLM_4_5,
    "glm-4.7": formats.GLM_4_7,
    "deepseek-v3": formats.DEEPSEEK_V3,
    "deepseek-v3.1": formats.DEEPSEEK_V3_1,
    "kimi": formats.KIMI,
    "mistral-nemo": formats.MISTRAL_NEMO,
    "mistral-small": formats.MISTRAL_SMALL,
    "devstral": formats.DEVSTRAL,
    "minimax": formats.MINIMAX,
    "dsml": formats.DSML_V4,
    "gemma-4": formats.GEMMA_4,
    "harmony": formats.HARMONY,
}
TAGGED_STYLES = [style for style, tool_format in STYLES.items() if tool_format.tags]
JSON_STYLES = [style for style in STYLES if style not in (*TAGGED_STYLES, "gemma-4")]
TEXT_STYLES = [style for style in STYLES if style != "harmony"]

_STRING = {"type": "string"}
PARAMETERS = {
    "read": {"type": "object", "properties": {"path": _STRING}},
    "write": {
        "type": "object",
        "properties": {"path": _STRING, "text": _STRING, "lines": {"type": "array"}},
    },
    "ping": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": parameters}}
    for name, parameters in PARAMETERS.items()
]


@cache
def _tool_config(style):
    return ToolConfig(
        format=STYLES[style],
        functions=[Function(name=name, parameters=schema) for name, schema in PARAMETERS.items()],
        required=False,
        parallel=True,
        marker_optional=STYLES[style].marker_optional,
        constrained=False,
    )


def make_parser(style):
    splitter = HarmonySplitter() if style == "harmony" else ReasoningSplitter("")
    return OutputParser(splitter, _tool_config(style))


def label_harmony(tokenizer, text):
    """Returns the text that Harmony's parser gets, in which labels stand for the headers."""
    stream = HarmonyStream(tokenizer.with_visible_tokens(MARKERS), calls=True)
    pieces = [stream.push(token) for token in tokenizer.encode(text, add_bos=False)]
    return "".join(pieces) + stream.finish()


def parse(style, pieces, *, ended_turn=True, stop_string=""):
    """Returns the parts of a text, and checks that they and their events keep their promises."""
    parser = make_parser(style)
    events = []
    for piece in pieces:
        events += parser.push(piece)
    events += parser.finish(ended_turn=ended_turn, stop_string=stop_string)
    _check_events(events, parser.parts)
    _check_parts(parser.parts)
    return parser.parts


def summarize(parts):
    """Gives a pair for each part: its kind and text, or a call's name and its parsed arguments.

    A call that is not whole has None for its arguments.
    """
    pairs = []
    for part in parts:
        if part.kind == "call":
            pairs.append((part.name, json.loads(part.text) if part.is_whole else None))
        else:
            pairs.append((part.kind, part.text))
    return pairs


def _check_events(events, parts):
    remaining = iter(events)
    for part in parts:
        assert next(remaining) == PartStarted(part)
        pieces = []
        event = next(remaining)
        while isinstance(event, PartGrew):
            assert event.part is part
            assert event.text
            pieces.append(event.text)
            event = next(remaining)
        assert event == PartEnded(part)
        assert "".join(pieces) == part.text
    assert next(remaining, None) is None


def _check_parts(parts):
    has_calls = any(part.kind == "call" for part in parts)
    for part in parts:
        part.text.encode()  # This fails on a lone surrogate.
        if part.kind == "call":
            assert part.name
            assert _is_json_object(part.text) == part.is_whole
            assert part.is_whole or part is parts[-1]
        elif part.kind == "text" and has_calls:
            assert part.text.strip()


def _is_json_object(text):
    def refuse(constant):
        raise ValueError(constant)

    try:
        return isinstance(json.loads(text, parse_constant=refuse), dict)
    except ValueError:
        return False

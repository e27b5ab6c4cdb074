"""These tests check which slips in a tool call are repaired, and what stays text."""

import json

import pytest

from ntx_gds.protocol.events import PartGrew
from ntx_gds.protocol.tools.text_reader import TextReader
from tests.support.call_parsing import (
    JSON_STYLES,
    STYLES,
    TAGGED_STYLES,
    TEXT_STYLES,
    TOOLS,
    label_harmony,
    make_parser,
    parse,
    summarize,
)
from tests.support.chat_models import calls_of, tool
from tests.support.schemas import closed_object
from tests.support.tool_call_families import write_calls

READ = ("read", {"path": "a.txt"})
WRITE = ("write", {"path": "a.txt", "text": "Hi"})
PING = ("ping", {})
STRICT_TOOLS = [tool("read", closed_object(path={"enum": ["a.txt"]}), strict=True)]
NEXT = "<|end|><|start|>assistant"


@pytest.fixture
def parts_of(family):
    """Gives a function that parses a text whole and by the character, and summarizes the parts."""

    def parse_both_ways(style, text, **ending):
        if style == "harmony":
            text = label_harmony(family("harmony").tokenizer, text)
        whole = summarize(parse(style, [text], **ending))
        assert summarize(parse(style, list(text), **ending)) == whole
        return whole

    return parse_both_ways


def with_json(style, arguments):
    """Writes a call of `write` whose arguments are this text."""
    return write_calls(style, [("write", {"§": 0})]).replace('{"§": 0}', arguments)


def without_last(text, tag):
    before, found, after = text.rpartition(tag)
    assert found
    return before + after


@pytest.mark.parametrize("style", TEXT_STYLES)
def test_parts_keep_their_order_and_lose_the_space_around_calls(parts_of, style):
    first = write_calls(style, [READ])
    second = write_calls(style, [WRITE, PING])
    text = f"<think>Hm.</think>\n\nOne.\n\n{first}\n\nTwo.\n{second}\n \n"
    expected = [("reasoning", "Hm."), ("text", "One."), READ, ("text", "Two."), WRITE, PING]
    assert parts_of(style, text) == expected
    assert parts_of(style, f" \n{first}\n \n{second}") == [READ, WRITE, PING]


@pytest.mark.parametrize("style", [style for style in TEXT_STYLES if style != "llama"])
@pytest.mark.parametrize("before", ["", "Let me look.\n\n"])
def test_the_marker_may_be_missing(parts_of, style, before):
    text = before + write_calls(style, [READ]).removeprefix(STYLES[style].markers[0]).lstrip()
    assert parts_of(style, text) == [("text", "Let me look.")] * bool(before) + [READ]


@pytest.mark.parametrize("style", TEXT_STYLES)
def test_any_of_the_last_tags_may_be_missing(parts_of, style):
    tool_format = STYLES[style]
    tags = [tool_format.call_end, tool_format.after_calls]
    tags.insert(0, tool_format.tags.after_value if tool_format.tags else "")
    tags = [tag.strip() for tag in tags if tag]
    for mask in range(2 ** len(tags)):
        text = write_calls(style, [READ, WRITE])
        for index, tag in enumerate(tags):
            if mask >> index & 1:
                text = without_last(text, tag)
        if tool_format.tags:  # A model that skips a tag also skips its line.
            text = text.replace("\n\n\n", "\n").replace("\n\n", "\n")
        assert parts_of(style, text) == [READ, WRITE], text


@pytest.mark.parametrize("style", TAGGED_STYLES)
def test_every_value_may_lack_its_end_tag(parts_of, style):
    end_tag = STYLES[style].tags.after_value
    text = write_calls(style, [WRITE, READ]).replace(end_tag, "\n" * ("\n" in end_tag))
    assert parts_of(style, text) == [WRITE, READ]
    assert parts_of(style, text, ended_turn=False) == [("write", None)]


@pytest.mark.parametrize("style", TEXT_STYLES)
@pytest.mark.parametrize(
    "value",
    [
        "End each value with </parameter> and go on.",
        "</arg_value> ends it, and so does </arg_value>",
        "a\n</parameter>\nb\n</arg_value>\nc",
        "</tool_call> or </function> or </think>",
        "a\n</function>\n</tool_call>\nb",
        "a</parameter></function></tool_call> b </arg_value></tool_call> c",
        "Use <parameter=text> or <arg_key>text</arg_key> here",
        "<tool_call><function=read><parameter=path>",
        "<parameters>\n</parameters>",
        "Call:\n§\nOr:\n§\nThat is all.",
        "§",
        '<bean>\n  <parameter name="a">1</parameter>\n</bean>\n',
        "</parameter> <tool_call> or </arg_value> <tool_call> ends it",
        'a</tool_call>\nkeys = ["<parameter=", "<arg_key>"]',
        'a</tool_call>\nstart = "<function=read><parameter=path>"\n',
        'a</tool_call>\nstart = "<tool_call>read<arg_key>path"\n',
    ],
)
def test_a_value_may_quote_tags(parts_of, style, value):
    quoted = PING if style == "gemma-4" else WRITE  # Its strings cannot hold their delimiter.
    value = value.replace("§", write_calls(style, [quoted]))
    calls = [("write", {"text": value, "path": "a.md"}), ("write", {"text": value}), READ]
    assert parts_of(style, write_calls(style, calls)) == calls


@pytest.mark.parametrize("style", TAGGED_STYLES)
@pytest.mark.parametrize("before", ["", "I will write it: "])
@pytest.mark.parametrize("after", [" and so on", "\nand so on"])
def test_a_value_may_quote_all_the_tags_that_end_a_call(parts_of, style, before, after):
    call = write_calls(style, [WRITE])
    quoting = ("write", {"text": call[call.index("Hi") :] + after})
    assert parts_of(style, before + write_calls(style, [quoting]))[-1] == quoting


@pytest.mark.parametrize("style", TAGGED_STYLES)
def test_a_limit_after_quoted_end_tags_leaves_the_call_cut(parts_of, style):
    text = write_calls(style, [WRITE]) + "` ends a call, and"
    assert parts_of(style, text, ended_turn=False) == [("write", None)]
    text = write_calls(style, [("write", {"text": f"Like {write_calls(style, [READ])}\nor §"})])
    assert parts_of(style, text[: text.index("§")], ended_turn=False) == [("write", None)]


@pytest.mark.parametrize("style", TAGGED_STYLES)
def test_a_file_that_the_end_of_the_turn_cuts_is_not_whole(parts_of, style):
    text = write_calls(style, [("write", {"text": 'import sys\nEND = "§"'})])
    assert parts_of(style, text[: text.index("§")]) == [("write", None)]


@pytest.mark.parametrize("style", TAGGED_STYLES)
def test_a_key_that_the_tool_lacks_is_returned_unless_it_may_be_quoted(parts_of, style):
    made_up = ("write", {"text": "a", "mode": "b"})
    assert parts_of(style, write_calls(style, [made_up])) == [made_up]
    tags = STYLES[style].tags
    in_a_sentence = f"Put {tags.after_value.strip()} {tags.before_key}mode{tags.after_key} there"
    repeating = write_calls(style, [WRITE]).replace("path", "text")
    for text in (write_calls(style, [("write", {"text": in_a_sentence})]), repeating):
        assert parts_of(style, text) == [("write", None)]


@pytest.mark.parametrize("style", TEXT_STYLES)
@pytest.mark.parametrize("between", ["Now this.", "\nNow this: ", "\nOne ` only. "])
def test_calls_with_text_between_them_stay_apart(parts_of, style, between):
    lines = ("write", {"text": "a\nb\n"})
    text = write_calls(style, [READ]) + between + write_calls(style, [lines]) + "\nDone."
    assert parts_of(style, text) == [READ, ("text", between.strip()), lines, ("text", "Done.")]


@pytest.mark.parametrize("style", TEXT_STYLES)
def test_a_call_that_ends_unclosed_reasoning_is_a_call(parts_of, style):
    quoting = ("write", {"text": "Close with </think> and answer."})
    draft = f"Maybe\n{write_calls(style, [PING])}\nNo."
    text = f"<think>{draft}\n{write_calls(style, [READ, quoting])}\n"
    assert parts_of(style, text) == [("reasoning", draft), READ, quoting]
    reasoning = f"Hm.\n{write_calls(style, [READ])}"
    assert parts_of(style, f"<think>{reasoning}", ended_turn=False) == [("reasoning", reasoning)]


@pytest.mark.parametrize("style", TEXT_STYLES)
def test_a_draft_in_closed_reasoning_stays_reasoning(parts_of, style):
    call = write_calls(style, [WRITE])
    for draft in (call, call[: call.index("Hi")] + "hm, no"):
        reasoning = ("reasoning", f"Try\n{draft}")
        start = f"<think>Try\n{draft}</think>"
        assert parts_of(style, start) == [reasoning]
        assert parts_of(style, start + "No.") == [reasoning, ("text", "No.")]
        assert parts_of(style, start + write_calls(style, [READ])) == [reasoning, READ]


@pytest.mark.parametrize("style", TEXT_STYLES)
@pytest.mark.parametrize(
    "template",
    [
        "A call looks like this:\n```xml\n{call}\n```",
        "~~~\n{call}\n~~~\nThat is the form.",
        "Write `{one_line}` to read.",
        "For example:\n\n    {one_line}\n\nIt reads.",
        "A call starts with {marker} and has a name.",
        "It starts with {marker}",
        "It starts with {marker}read",
        "Write {unknown} and so on.",
        "I could write {one_line} but will not.",
        "read the file, and then\nping",
        "read {{ color: red }}",
        '{{"name": "read", "age": 3}}',
    ],
)
def test_text_that_shows_a_call_is_unchanged(parts_of, style, template):
    call = write_calls(style, [READ])
    text = template.format(
        call=call,
        one_line=call.replace("\n", "").replace("```json", "").replace("```", ""),
        marker=STYLES[style].markers[0],
        unknown=write_calls(style, [("example", {"a": "b"})]),
    )
    assert parts_of(style, text) == [("text", text)]


@pytest.mark.parametrize(
    "text",
    [
        "Start with <function=read> and go on.",
        "Start with <tool_call><function=read><parameter=path> and then the value.",
        "<function=read> is the tag.",
        "<function=example>\n<parameter=a>\nb\n</parameter>\n</function>",
    ],
)
def test_a_mention_of_qwens_tags_is_unchanged(parts_of, text):
    assert parts_of("qwen", text) == [("text", text)]


@pytest.mark.parametrize("style", TEXT_STYLES)
@pytest.mark.parametrize("before", ["```py\nnever closed", "```\ncode\n```", "One ` only"])
def test_a_call_after_code_is_a_call(parts_of, style, before):
    assert parts_of(style, f"{before}\n{write_calls(style, [READ])}") == [("text", before), READ]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["functions.read", "functions.functions.read", "tools.read"])
def test_a_name_may_have_a_prefix_too_many(parts_of, style, name):
    assert parts_of(style, write_calls(style, [(name, READ[1])])) == [READ]


@pytest.mark.parametrize("style", ["kimi", "harmony"])
def test_a_name_may_lack_its_prefix(parts_of, style):
    assert parts_of(style, write_calls(style, [READ]).replace("functions.", "")) == [READ]


@pytest.mark.parametrize("style", STYLES)
def test_a_marked_call_of_an_unknown_tool_is_returned(parts_of, style):
    assert parts_of(style, write_calls(style, [("fly", {"a": 1})])) == [("fly", {"a": 1})]


@pytest.mark.parametrize("style", JSON_STYLES)
@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"text": "a\n\tb"}', {"text": "a\n\tb"}),
        ('{"lines": [1, 2,], }', {"lines": [1, 2]}),
        (r'{"text": "\d+ \u12 it\'s \u00e9"}', {"text": "\\d+ \\u12 it's é"}),
        ("{'text': 'a \"b\"', 'lines': [True, None]}", {"text": 'a "b"', "lines": [True, None]}),
        (json.dumps('{"text": "a\nb"}'), {"text": "a\nb"}),
        ("null", {}),
        ('""', {}),
        ('{"text": "a"}}', {"text": "a"}),
    ],
)
def test_json_is_repaired(parts_of, style, text, arguments):
    assert parts_of(style, with_json(style, text)) == [("write", arguments)]


@pytest.mark.parametrize("style", JSON_STYLES)
def test_braces_are_added_only_at_the_end_of_a_turn(parts_of, style):
    text = with_json(style, '{"lines": [{"a": 1}]§')
    text = text[: text.index("§")]
    assert parts_of(style, text) == [("write", {"lines": [{"a": 1}]})]
    assert parts_of(style, text, ended_turn=False) == [("write", None)]
    assert parts_of(style, text, ended_turn=False, stop_string="}") == [("write", None)]


@pytest.mark.parametrize("style", JSON_STYLES)
@pytest.mark.parametrize(
    "text",
    [
        '{"text": "say "hi" now"}',
        '{"text": "print("}")"}',
        '{"text": "never closed}',
        '{"path": "a"}, "text": "b"}',
        '{"path": "a" "text": "b"}',
        '{"lines": [NaN]}',
        '{"lines": [1e999]}',
        '{"lines": ' + "[" * 2000 + "]" * 2000 + "}",
        '"a.txt"',
    ],
    ids=lambda text: text[:30],
)
def test_a_call_beyond_repair_is_not_whole(parts_of, style, text):
    assert parts_of(style, with_json(style, text)) == [("write", None)]


@pytest.mark.parametrize(
    ("style", "text", "parts"),
    [
        ("hermes", '<tool_call>{"name": "read", "path": "a.txt"}</tool_call>', [READ]),
        ("hermes", '<tool_call>{"name": "ping"</tool_call>', [PING]),
        ("hermes", '<tool_call>{"name": "ping", "arguments": {},}</tool_call>', [PING]),
        ("hermes", '<tool_call>{"name": "read", "arguments": {"path": "a.txt"</tool_call>', [READ]),
        ("hermes", '<tool_call><tool_call>{"name": "ping"}</tool_call></tool_call>', [PING]),
        ("granite", '[{"name": "ping", "arguments": {}, {"name": "ping"},]', [PING, PING]),
        ("qwen", write_calls("hermes", [READ]), [READ]),
        ("qwen", "Now.<function=ping></function>", [("text", "Now."), PING]),
        ("qwen", "<tool_call>\n<function=ping>", [PING]),
        ("qwen", "<function=read>\n<parameter=path\na.txt\n</parameter>\n</function>", [READ]),
        ("qwen", "<function=read>\n<parameter=path>\na.txt\n</parameter1>\n</function>", [READ]),
        ("qwen", "<function=read><parameter=path>a.txt</parameter>\nOk", [READ, ("text", "Ok")]),
        ("qwen", "<function=read><parameter=path>a.txt</parameter> Ok", [("read", None)]),
        ("qwen", "<function=write><parameter=lines>[1,]</parameter>", [("write", {"lines": [1]})]),
        (
            "qwen",
            "<function=write><parameter=path>a</parameter>\nand\n<parameter=text>b</parameter>",
            [("write", None)],
        ),
        (
            "qwen",
            "<function=read>\n<parameter=path>\na.t\n" + write_calls("qwen", [READ]),
            [("read", None)],
        ),
        ("glm-4.7", "<tool_call>read<arg_key>path<arg_value>a.txt</arg_value></tool_call>", [READ]),
        ("glm-4.7", "<tool_call>read<arg_key>path</arg_key>a.txt</arg_value></tool_call>", [READ]),
        ("devstral", '[TOOL_CALLS]read{"path": "a.txt"}[TOOL_CALLS]ping[ARGS]', [READ, PING]),
        ("devstral", write_calls("mistral-nemo", [READ]), [READ]),
        ("kimi", write_calls("kimi", [READ]).replace("<|tool_call_begin|>", ""), [READ]),
        ("deepseek-v3", write_calls("deepseek-v3", [READ]).replace("```json", "```"), [READ]),
    ],
)
def test_slips_of_one_style(parts_of, style, text, parts):
    assert parts_of(style, text) == parts


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>analysis to=functions.read code<|message|>",
        "<|channel|>commentary to=functions.read<|channel|>commentary<|message|>",
        "<|channel|>commentary to=functions.readcommentary<|message|>",
        "<|channel|>commentary to=functions.read?<|message|>",
        "<|channel|>commentary to=assistant<|channel|>commentary to=read<|message|>",
        "<|channel|>commentary <|constrain|>functions.read<|message|>",
        "<|channel|>commentary to=functions.read <|constrain|>json",
    ],
)
def test_slips_in_harmonys_header(parts_of, header):
    text = f'<|channel|>analysis<|message|>Hm.{NEXT}{header}{{"path": "a.txt"}}'
    assert parts_of("harmony", text) == [("reasoning", "Hm."), READ]


@pytest.mark.parametrize("end", ["", "<|message|>"])
def test_a_harmony_call_may_lack_its_arguments(parts_of, end):
    text = f"<|channel|>commentary to=functions.ping{end}"
    assert parts_of("harmony", text) == [PING]
    assert PING not in parts_of("harmony", text, ended_turn=False)


def test_a_message_to_a_built_in_tool_is_reasoning(parts_of):
    text = '<|channel|>analysis to=browser.read<|message|>{"id": 1}'
    assert parts_of("harmony", text) == [("reasoning", '{"id": 1}')]


@pytest.mark.parametrize("style", TEXT_STYLES)
@pytest.mark.parametrize("before", ["", "Let me write it.", "Here:\n"])
def test_a_long_string_streams(style, before):
    line = "if a < b: print('</b>')\n"
    text = before + write_calls(style, [("write", {"text": line * 9 + "§"})])
    events = make_parser(style).push(text[: text.index("§")])
    streamed = [e.text for e in events if isinstance(e, PartGrew) and e.part.kind == "call"]
    assert "".join(streamed).count("print") == 9


@pytest.mark.parametrize("style", TEXT_STYLES)
def test_the_work_of_parsing_is_linear(style, monkeypatch):
    """It counts the characters that are read again, in texts that make the parser look ahead."""
    monkeypatch.setattr("ntx_gds.protocol.tools.text_reader._FREE_REREAD_CHARS", 0)
    distances = []
    rewind = TextReader.rewind

    def counting_rewind(reader, position):
        distances.append(reader.position - position)
        rewind(reader, position)

    monkeypatch.setattr(TextReader, "rewind", counting_rewind)
    call = write_calls(style, [WRITE])
    half_call = call[: call.index("Hi")]
    for text in (f"{call}\nOk.\n" * 100, "<think>" + f"{half_call}\n" * 100, half_call * 100):
        distances.clear()
        parse(style, [text])
        assert sum(distances) < 15 * len(text)


def test_a_malformed_call_ends_with_length_and_can_be_sent_back(family):
    model = family("hermes")
    choice = model.says(with_json("hermes", '{"text": "say "hi" now"}'), tools=TOOLS)
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"text": "say "'
    assert "write" in model.prompt(messages=[{"role": "user", "content": "a"}, choice["message"]])


@pytest.mark.parametrize("style", ["hermes", "devstral"])
def test_a_stop_string_in_a_name_cuts_the_answer_short(family, style):
    choice = family(style).says(write_calls(style, [READ, WRITE]), tools=TOOLS, stop="rite")
    assert calls_of(choice) == [READ]
    assert choice["finish_reason"] == "length"


def test_a_cancelled_call_is_not_repaired(family):
    builder = family("qwen").accept(tools=TOOLS, reasoning_effort="none")
    (generation,) = builder.generations
    generation.read_text = iter(["<tool_call><function=read><parameter=path>a.t"]).__next__
    generation.abort()
    (choice,) = builder.whole_response()["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"path": "a.t'


@pytest.mark.parametrize("body", [{}, {"parallel_tool_calls": False}, {"tools": STRICT_TOOLS}])
def test_qwen_calls_without_its_marker_or_without_closing_its_reasoning(family, body):
    call = write_calls("qwen", [READ])
    for text in (f"Hm.\n{call}", "Hm.</think>\n\n" + call.removeprefix("<tool_call>\n")):
        choice = family("qwen").says(text, **{"tools": TOOLS} | body)
        assert choice["message"]["reasoning_content"] == "Hm."
        assert calls_of(choice) == [READ]
        assert choice["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("arguments", [{"path": "b.txt"}, {}])
def test_a_repaired_call_of_a_strict_tool_must_fit_its_schema(family, arguments):
    call = write_calls("qwen", [("read", arguments)])
    for text in (f"Hm.\n{call}", "Hm.</think>\n\n" + call.removeprefix("<tool_call>\n")):
        choice = family("qwen").says(text, tools=STRICT_TOOLS)
        assert choice["message"]["tool_calls"][0]["function"] == {"name": "read", "arguments": ""}
        assert choice["finish_reason"] == "length"


def test_a_string_in_a_structured_answer_holds_no_call(family):
    text = json.dumps("<tool_call>ping</tool_call>")
    response_format = {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}}
    body = {"tools": TOOLS, "response_format": response_format, "reasoning_effort": "none"}
    assert family("glm-4.7").says(text, **body)["message"]["content"] == text

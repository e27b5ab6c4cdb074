"""Tests how an input file becomes batch items, and how their defaults are filled in."""

import json
import os
import random
from contextlib import closing

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.jobs.input.file import MAX_ENTRY_CHARS, InputFile
from ntx_gds.jobs.rows import BatchItem, Failure, Label
from ntx_gds.protocol.responder import CHAT_URL as CHAT
from ntx_gds.protocol.responder import COMPLETIONS_URL as COMPLETIONS
from tests.support.batch_inputs import read, read_prompts
from tests.support.batch_jobs import prompts, write_lines

HELLO = [{"role": "user", "content": "Hello"}]


def item(line, custom_id, url, body):
    return BatchItem(Label(line, line, custom_id), url, body)


@pytest.mark.parametrize("as_json", [True, False])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_files_as_people_save_them(tmp_path, encoding, bom, newline, as_json):
    # The last prompt has CR and LF bytes in UTF-16 and UTF-32.
    by_line = {1: "caf\xe9 \U0001f600", 4: " a\u2028b\x85c ", 5: "\u0a0d\u0d0a"}

    def spell(prompt):
        return json.dumps({"prompt": prompt}, ensure_ascii=False) if as_json else prompt

    lines = [spell(by_line[1]), "", " \t", spell(by_line[4]), spell(by_line[5])]
    path = tmp_path / "in"
    path.write_bytes((bom + newline.join(lines)).encode(encoding))
    assert read(path) == [
        item(line, f"line-{line}", COMPLETIONS, {"prompt": prompt})
        for line, prompt in by_line.items()
    ]


def test_each_form_of_line(tmp_path):
    lines = [
        {"custom_id": "a", "method": "POST", "url": CHAT, "body": {"messages": HELLO}},
        {"custom_id": 7, "body": {"prompt": "x"}},
        {"messages": HELLO, "seed": 1},
        "\ufeff" + json.dumps({"custom_id": "b", "prompt": "x"}),
    ]
    assert read(write_lines(tmp_path / "in.jsonl", lines)) == [
        item(1, "a", CHAT, {"messages": HELLO}),
        item(2, 7, COMPLETIONS, {"prompt": "x"}),
        item(3, "line-3", CHAT, {"messages": HELLO, "seed": 1}),
        item(4, "b", COMPLETIONS, {"prompt": "x"}),
    ]


def test_the_content_decides_where_the_name_does_not(tmp_path):
    mostly_json = write_lines(tmp_path / "in.txt", ["{broken", *prompts(2)])
    assert read(mostly_json)[1].label.custom_id == "p0"
    mostly_text = write_lines(tmp_path / "in.txt", ['{"prompt": 1} means what?', "Hello", "Bye"])
    items = read(mostly_text, text_is_chat=True)
    assert items[1] == item(2, "line-2", CHAT, {"messages": HELLO})


@pytest.mark.parametrize(
    "lines",
    [
        ["[INST] Hello [/INST]", "[INST] Bye [/INST]"],
        ["{name} is a placeholder", "Hello"],
        ['["Hello", "world"] in French?'],
        ['{"a": 1} is valid JSON?', '[{"a": 1}] too?'],
        ['{"a": 1}', '{"b": 2}'],
        ['["a", "b"]', '["c", "d"]'],
        ["[1, 2, 3]"],
        ["{1, 2, 3}"],
        ["[", "What is that sign?", "And this one?"],
        ['"prompt": "a word"', "Explain the line above.", "And this one."],
        ["Be kind, prompt, and fair.", "Prompt, please: what is 2 + 2?"],
        ["quick", "prompt", "swift"],
        ["Hello", "Write SQL for the columns name, id, prompt, and date.", "Bye"],
        ["Name them:", "quick,prompt,swift", "Thanks"],
        ["Translate:\tcat", "Translate:\tdog"],
        ['"Hello', "PK is a band"],
    ],
)
def test_prose_that_resembles_another_layout_is_read_line_by_line(tmp_path, lines):
    found = read_prompts(tmp_path / "in.txt", "\n".join(lines))
    assert found == [(f"line-{number}", text) for number, text in enumerate(lines, 1)]


@pytest.mark.parametrize("name", ["in.jsonl", "in.txt"])
@pytest.mark.parametrize("broken", ['{"prompt": "torn', "[1, 2]", "[oops", "{", "oops"])
@pytest.mark.parametrize("position", range(3))
def test_json_lines_may_have_a_broken_line_anywhere(tmp_path, name, broken, position):
    lines = ['{"prompt": "a"}'] * 3
    lines[position] = broken
    expected = [(f"line-{number}", "a") for number in (1, 2, 3)]
    expected[position] = (f"line-{position + 1}", "invalid_line")
    assert read_prompts(tmp_path / name, "\n".join(lines)) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_line_appended_in_utf_16_is_never_a_prompt(tmp_path, encoding):
    appended = '{"prompt": "b"}\r\n'.encode(encoding)
    found = read_prompts(tmp_path / "in.jsonl", b'{"prompt": "a"}\n' + appended)
    assert {result for _, result in found[1:]} == {"invalid_line"}
    for name in ("in.txt", "in.csv"):
        with pytest.raises(NtxError, match="Line 201 .* mixes encodings"):
            read_prompts(tmp_path / name, b"prompt\n" * 200 + appended)


def test_a_named_encoding_yields_to_the_files_own(tmp_path):
    for encoding in ("cp1252", "utf-8-sig", "utf-16"):
        found = read_prompts(tmp_path / "in", "caf\xe9".encode(encoding), encoding="Windows-1252")
        assert found == [("line-1", "caf\xe9")]


@pytest.mark.parametrize("name", ["ANSI", "", "base64", "rot13", "idna", "utf-16", "a\0"])
def test_what_is_no_code_page_is_refused(tmp_path, name):
    with pytest.raises(NtxError, match="not the name of a code page"):
        read_prompts(tmp_path / "in", "a", encoding=name)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"prompt": "x"', "JSON"),
        (b'"x"', "not a JSON object"),
        (b'{"text": "x"}', "holds no request"),
        (b'{"url": "/v1/completions", "body": []}', "holds no request"),
        (b'{"url": "/v1/embeddings", "body": {}}', "/v1/embeddings"),
        (b'{"url": [], "body": {}}', "Its url"),
        (b'{"method": "GET", "prompt": "x"}', "Use POST"),
        (b'{"custom_id": [], "prompt": "x"}', "custom_id"),
        (b'{"prompt": "caf\xe9"}', "not valid UTF-8"),
        (b'{"prompt": "x", "seed": ' + b"9" * 5000 + b"}", "JSON"),
        (b"[" * 100_000, "deep|nest"),
        (b"x" * (2 * MAX_ENTRY_CHARS + 3), "longer than the limit"),
    ],
    ids=lambda value: str(value[:24]),
)
def test_a_bad_line_fails_alone(tmp_path, line, reason):
    path = tmp_path / "in.jsonl"
    path.write_bytes(b'{"prompt": "a"}\n' + line + b'\n{"prompt": "b"}\n')
    before, bad, after = read(path)
    assert isinstance(bad, Failure)
    assert any(word in bad.message for word in reason.split("|")), bad
    assert bad.label.line == 2
    assert before.body == {"prompt": "a"}
    assert after.label.line == 3
    assert after.body == {"prompt": "b"}


def test_utf_16_that_is_cut_inside_a_character(tmp_path):
    path = tmp_path / "in.txt"
    path.write_bytes("one\ntwo".encode("utf-16")[:-1])
    whole, cut = read(path)
    assert whole.body == {"prompt": "one"}
    assert "not valid UTF-16" in cut.message


@pytest.mark.parametrize("seed", range(5))
def test_each_repeat_of_an_id_names_the_first(tmp_path, seed):
    ids = [f"id{n}" for n in random.Random(seed).choices(range(150), k=300)]
    lines = [{"custom_id": custom_id, "prompt": "x"} for custom_id in ids]
    found = read(write_lines(tmp_path / "in.jsonl", lines))
    for line, (custom_id, parsed) in enumerate(zip(ids, found, strict=True), 1):
        first_line = ids.index(custom_id) + 1
        if line == first_line:
            assert isinstance(parsed, BatchItem)
        else:
            assert parsed.label.custom_id is None
            assert f"'{custom_id}' is also on line {first_line}." in parsed.message


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n\n", "is empty"),
        (b"[ ]", "has no requests"),
        (b'{"text": "a"}\n{"text": "b"}\n', "no request that can be read. Line 1: It holds no"),
    ],
)
def test_a_file_with_nothing_to_answer_is_refused_whole(tmp_path, data, reason):
    path = tmp_path / "in.json"
    path.write_bytes(data)
    with pytest.raises(NtxError, match=reason):
        read(path)


def test_only_a_regular_file_is_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, reason in (
        ("pipe", "not a regular file"),
        (".", "not a regular file"),
        ("missing", "No such file"),
    ):
        with pytest.raises(NtxError, match=reason):
            InputFile(tmp_path / name)


def test_an_edit_during_the_job_stops_it_but_a_touch_does_not(tmp_path):
    path = write_lines(tmp_path / "in.txt", "abc")
    with closing(InputFile(path)) as file:
        lines = file.filled_lines()
        next(lines)
        os.utime(path, (1, 1))
        assert next(lines).text == "b"
        write_lines(path, "abd")
        with pytest.raises(NtxError, match="changed while the job ran"):
            next(lines)

"""Tests the reading of JSON arrays, and of objects that are not one to a line."""

import json
import random
import tracemalloc

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.jobs.defaults import JobDefaults
from ntx_gds.jobs.input import file as input_file
from ntx_gds.jobs.input.reader import open_input
from tests.support.batch_inputs import read, read_prompts

REQUESTS = [{"custom_id": "a", "prompt": 'caf\xe9 "]}'}, {"prompt": "b"}, {"body": {"prompt": "c"}}]
EXPECTED = [("a", 'caf\xe9 "]}'), ("request-2", "b"), ("request-3", "c")]
COMPACT = [json.dumps(request) for request in REQUESTS]
INDENTED = [json.dumps(request, indent=2) for request in REQUESTS]

names = pytest.mark.parametrize("name", ["in.json", "in.jsonl", "in.txt", "in.csv"])


@names
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(REQUESTS),
        json.dumps(REQUESTS, indent="\t").replace("\n", "\r\n").encode("utf-16"),
        "[\n" + ",\n".join(COMPACT) + "\n]",
        "[" + ",\n ".join(COMPACT) + ",]",
        "\n".join(INDENTED),
        "\n\ufeff".join(INDENTED),
        "".join(COMPACT),
        ",\n".join(COMPACT),
        "\n".join([*COMPACT[:2], INDENTED[2]]),
    ],
    ids=range(9),
)
def test_each_layout_gives_its_requests(tmp_path, name, text):
    assert read_prompts(tmp_path / name, text) == EXPECTED


@names
@pytest.mark.parametrize("indent", [None, 2])
def test_a_string_is_a_users_message(tmp_path, name, indent):
    path = tmp_path / name
    path.write_text(json.dumps(["Hi", "a\nb"], indent=indent))
    messages = [item.body["messages"] for item in read(path, text_is_chat=True)]
    assert messages == [[{"role": "user", "content": text}] for text in ("Hi", "a\nb")]


def test_a_value_that_is_no_request_fails_alone_and_names_its_line(tmp_path):
    path = tmp_path / "in.json"
    path.write_text(json.dumps([{"prompt": "a"}, 5, "", {"text": "b"}, "c"], indent=1))
    found = read(path)
    assert [failure.label.line for failure in found[1:4]] == [5, 6, 7]
    assert {failure.code for failure in found[1:4]} == {"invalid_line"}
    assert found[4].body == {"prompt": "c"}


@pytest.mark.parametrize("seed", range(20))
def test_where_the_chunks_end_changes_nothing(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(input_file, "_CHUNK_CHARS", rng.randint(1, 9))
    scalars = [True, None, -1.25e-30, 10**30]
    values = []
    for _ in range(20):
        text = "".join(rng.choices('ab"\\\n{]\xe9\U0001f600', k=rng.randint(1, 30)))
        values += [{"prompt": text, "x": rng.choice(scalars)}, rng.choice(scalars)]
    path = tmp_path / "in.json"
    path.write_text(json.dumps(values, indent=rng.choice([None, 1])))
    bodies = [value if isinstance(value, dict) else None for value in values]
    assert [item.body for item in read(path)] == bodies


def test_an_array_is_not_held_in_memory(tmp_path):
    path = tmp_path / "in.json"
    path.write_text(json.dumps([{"prompt": "x" * 20_000}] * 1000, indent=1))
    tracemalloc.start()
    with open_input(path, JobDefaults()) as reader:
        _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert reader.num_items == 1000
    assert peak_bytes < path.stat().st_size / 4


def test_the_limit_is_on_a_value_and_not_on_its_line(tmp_path):
    half = "x" * (input_file.MAX_ENTRY_CHARS // 2)
    assert len(read_prompts(tmp_path / "in.txt", json.dumps([half] * 3))) == 3
    with pytest.raises(NtxError, match="longer than the limit"):
        read_prompts(tmp_path / "in.txt", json.dumps([half * 5]))


@pytest.mark.parametrize("name", ["in.json", "in.txt"])
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (json.dumps(REQUESTS, indent=1)[:-2], "ends before its array does"),
        (json.dumps(REQUESTS)[:34], "at line 1: Unterminated string"),
        ("[\n" + "\n".join(COMPACT) + "\n]", "at line 3: Expecting ',' or ']'"),
        ('[{"prompt": "Say "hi" now"}]', "at line 1: Expecting ',' delimiter"),
        (repr(REQUESTS), "double quotes"),
        ("\n".join(INDENTED)[:-1], "not valid JSON at line 1[12]"),
        (f"```json\n{json.dumps(REQUESTS, indent=1)}\n```", "at line 1: Expecting an object"),
        (f"```\n{json.dumps(REQUESTS)}\n```", "at line 1: Expecting an object"),
        (json.dumps(REQUESTS, indent=1) + "\nThanks", "more after the array"),
        ('["a", ' + "[" * 100_000, "nests too deeply"),
        (b'[\n"a",\n"caf\xe9"]', "Line 3 .*--encoding windows-1252"),
        (json.dumps({"requests": REQUESTS}, indent=1), "holds no request"),
    ],
    ids=range(12),
)
def test_a_broken_document_is_refused_whole(tmp_path, name, content, reason):
    with pytest.raises(NtxError, match=reason):
        read_prompts(tmp_path / name, content)

"""Follows the advice that `batch` gives for a prompt that is too long, and for JSON cut short."""

import json

import pytest

from ntx_gds.errors import NtxError
from tests.support.batch_jobs import batch_in_process as batch
from tests.support.batch_jobs import rows, texts, write_lines

PHRASE = "a long and fixed phrase"
SCHEMA = {"const": PHRASE}
WANTS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
SHORT_AND_LONG = [{"prompt": "a"}, {"prompt": "x" * 300}, {"prompt": "b", "top_p": 2}]


def summary(*arguments, status):
    return json.loads(batch(*arguments, "--json", status=status).stdout)


def test_a_larger_context_answers_the_long_line_and_keeps_the_others(model, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", SHORT_AND_LONG)
    out = tmp_path / "out"
    job = [model, source, out, "-n", 4, "--seed", 1]
    assert "same command with a larger -c" in batch(*job, status=3).stderr
    before = rows(out)
    assert "larger -c" in before[2]["error"]["message"]

    assert summary(*job, "-c", 512, status=3)["new_rows"] == 1
    assert rows(out)[1] == before[1]
    assert rows(out)[3] == before[3]
    batch(model, source, tmp_path / "fresh", "-n", 4, "--seed", 1, "-c", 512, status=3)
    assert texts(out) == texts(tmp_path / "fresh")

    for context in (512, 256):
        assert summary(*job, "-c", context, status=3)["new_rows"] == 0
    with pytest.raises(NtxError, match="--context 256, and this run has --context 128"):
        batch(*job, "-c", 128)


def test_a_context_that_is_too_large_to_load_can_be_lowered_again(model, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", SHORT_AND_LONG[:2])
    job = [model, source, tmp_path / "out", "-n", 4]
    batch(*job, status=3)
    with pytest.raises(NtxError, match="--vram"):
        batch(*job, "-c", 100_000, "--vram", "1M", "--ram", "1M")
    assert summary(*job, "-c", 512, status=0)["rows"] == 2


def test_a_job_with_nothing_to_answer_loads_no_model(model, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", SHORT_AND_LONG[1:])
    result = batch(model, source, tmp_path / "out", status=3)
    assert "0 answered and 2 failed" in result.stderr
    assert "Loading" not in result.stderr


def test_json_that_n_cuts_short_is_a_failure_until_n_is_larger(model, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": "a", **WANTS_JSON}, {"prompt": "b"}])
    out = tmp_path / "out"
    for new_rows in (2, 0):
        found = summary(model, source, out, "-n", 4, status=3)
        assert (found["new_rows"], found["failed"], found["cut_short"]) == (new_rows, 1, 1)
    before = rows(out)
    assert before[1]["error"]["code"] == "cut_short"
    assert "larger -n" in before[1]["error"]["message"]
    assert before[1]["response"]["body"]["choices"][0]["finish_reason"] == "length"

    assert summary(model, source, out, "-n", 5, status=3)["new_rows"] == 1
    for new_rows in (1, 0):
        found = summary(model, source, out, "-n", 80, status=0)
        assert (found["new_rows"], found["cut_short"]) == (new_rows, 0)
    assert json.loads(texts(out)[1]) == PHRASE
    assert rows(out)[2] == before[2]


def test_the_advice_names_the_limit_that_was_met(model, tmp_path):
    lines = [
        {"prompt": "x" * 250, **WANTS_JSON},
        {"prompt": "a", "max_tokens": 3, **WANTS_JSON},
        {"prompt": "a", "stop": "fixed", **WANTS_JSON},
    ]
    out = tmp_path / "out"
    job = [model, write_lines(tmp_path / "in.jsonl", lines), out, "-n", 80]
    assert summary(*job, status=3)["cut_short"] == 3
    for row, advice in zip(rows(out).values(), ("-c", "own max_tokens", "stop"), strict=True):
        assert advice in row["error"]["message"]
    assert summary(*job, "-c", 512, status=3)["cut_short"] == 2
    assert json.loads(texts(out)[1]) == PHRASE


@pytest.mark.parametrize("flags", [("-n", 3), ("-n", 8), ()])
def test_n_stays_as_it_is_for_free_text(model, tmp_path, flags):
    job = [model, write_lines(tmp_path / "in.txt", ["a"]), tmp_path / "out"]
    batch(*job, "-n", 4)
    with pytest.raises(NtxError, match="started with --max-tokens 4"):
        batch(*job, *flags)


def test_one_schema_serves_a_whole_table(model, tmp_path):
    out = tmp_path / "out"
    job = [model, write_lines(tmp_path / "in.csv", ["prompt", "a", "b"]), out]
    with pytest.raises(NtxError, match="schema"):
        batch(*job, "--json-schema", '{"age": "integer"}')
    assert not out.exists()

    batch(*job, "--json-schema", json.dumps(SCHEMA))
    assert [json.loads(text) for text in texts(out).values()] == [PHRASE] * 2
    with pytest.raises(NtxError, match="this run has no --json-schema"):
        batch(*job)

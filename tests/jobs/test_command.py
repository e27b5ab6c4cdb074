"""Runs `batch` as a user would, through interruptions and refusals."""

import json
import os
import re
import resource
import signal

import pexpect
import pytest
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion

from tests.support.batch_jobs import (
    batch,
    command,
    prompts,
    rows,
    started,
    texts,
    wait_for_rows,
    write_lines,
)
from tests.support.program import ROOT, generate

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
MIXED = [
    {
        "custom_id": "chat",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"model": "x", "messages": HELLO},
    },
    {
        "custom_id": "plain",
        "method": "POST",
        "url": "/v1/completions",
        "body": {"prompt": "Once", "seed": 3, "n": 2},
    },
    "",
    '{"prompt": "torn',
    {"custom_id": "chat", "prompt": "again"},
    {"custom_id": "long", "prompt": "x" * 300},
    {"custom_id": "hot", "prompt": "x", "temperature": -1},
    {"messages": HELLO, "temperature": 0, "stream": True},
    *prompts(120),
]
OPTIONS = ("-n", 6, "--seed", 1)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("in") / "in.jsonl", MIXED)


@pytest.fixture(scope="module")
def reference_run(model, source):
    """Runs the job undisturbed. Returns its output's path and the finished process."""
    output = source.with_name("reference.jsonl")
    result = batch(model, source, output, *OPTIONS, "--json", status=3)
    return output, result


@pytest.fixture(scope="module")
def reference(reference_run):
    output, _ = reference_run
    return output


def test_rows_are_what_openais_client_expects(reference):
    found = rows(reference)
    assert list(found) == [1, 2, *range(4, len(MIXED) + 1)]
    assert all(list(row) == ["id", "custom_id", "response", "error"] for row in found.values())
    assert found[1]["custom_id"] == "chat"
    assert found[1]["response"]["status_code"] == 200
    assert found[1]["error"] is None
    assert ChatCompletion.model_validate(found[1]["response"]["body"]).usage.completion_tokens == 6
    assert len(Completion.model_validate(found[2]["response"]["body"]).choices) == 2

    failures = {}
    for line, row in found.items():
        if not row["response"]:
            error = BatchError.model_validate(row["error"])
            failures[line] = (error.line, row["custom_id"], error.code)
    assert failures == {
        4: (4, "line-4", "invalid_line"),
        5: (5, None, "duplicate_custom_id"),
        6: (6, "long", "context_length_exceeded"),
        7: (7, "hot", "invalid_request_error"),
    }


def test_the_summary_adds_up(reference_run):
    output, result = reference_run
    summary = json.loads(result.stdout)
    assert summary["rows"] == summary["new_rows"] == 127
    assert summary["failed"] == 4
    assert summary["energy_wh"] is None
    assert summary["passes"] < 30

    bodies = [row["response"]["body"] for row in rows(output).values() if row["response"]]
    for key in ("prompt_tokens", "completion_tokens"):
        assert summary[key] == sum(body["usage"][key] for body in bodies)
    assert "123 answered and 4 failed" in result.stderr
    assert "Wh" not in result.stderr


def test_answers_are_those_of_generate(model, reference):
    answers = texts(reference)
    assert answers[2] == generate(model, "-n", 6, "-p", "Once", "--raw", "--seed", 3)["text"]
    assert answers[8] == generate(model, "-n", 6, "-p", "Hello", "-t", 0)["text"]


def test_kills_and_power_cuts_change_no_answer(model, source, reference, tmp_path):
    out = tmp_path / "out.jsonl"
    for num_rows, stop_signal, torn_tail in (
        (2, signal.SIGKILL, b'{"id": "batch'),
        (20, signal.SIGINT, bytes(4096)),
    ):
        with started(model, source, out, *OPTIONS, "--max-seqs", 1) as process:
            wait_for_rows(process, out, num_rows)
            process.send_signal(stop_signal)
            says_how_to_resume = "same command to resume" in process.stderr.read()
            assert says_how_to_resume == (stop_signal == signal.SIGINT)
            assert process.wait() in (-signal.SIGKILL, 130)
        kept = out.read_bytes()
        out.write_bytes(kept + torn_tail)
    result = batch(model, source, out, *OPTIONS, "--max-seqs", 7, "--draft", "lookup", status=3)
    assert "half written" in result.stderr
    assert out.read_bytes().startswith(kept)
    assert texts(out) == texts(reference)

    finished = out.read_bytes()
    again = batch(model, source, out, *OPTIONS, "--json", status=3)
    assert json.loads(again.stdout)["new_rows"] == 0
    assert out.read_bytes() == finished


def test_a_full_disk_keeps_whole_rows(model, source, reference, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    out = tmp_path / "out"
    arguments = [model, source, out, *OPTIONS]
    result = batch(*arguments, "--max-seqs", 8, status=1, preexec_fn=limit_file_size)
    assert "same command to resume" in result.stderr
    assert 10 < len(rows(out)) < 60
    batch(*arguments, status=3)
    assert texts(out) == texts(reference)


def test_without_a_seed_lines_differ_and_a_resume_does_not(model, tmp_path):
    source = write_lines(tmp_path / "in.txt", ["Same"] * 6)
    out = tmp_path / "out"
    batch(model, source, out, "-n", 12, "--temperature", 5)
    first = texts(out)
    assert len(set(first.values())) == 6

    out.write_bytes(out.read_bytes()[:-1500])
    batch(model, source, out, "-n", 12, "--temperature", 5, "--threads", 1)  # It changes no answer.
    assert texts(out) == first
    assert rows(out)[1]["response"]["body"]["object"] == "chat.completion"


def test_refusals_change_nothing(model, other_model, source, reference, tmp_path):
    output_before = reference.read_bytes()
    source_before = source.read_bytes()
    other_source = write_lines(tmp_path / "in.jsonl", MIXED[:-1])
    for arguments, reason in (
        ((other_model, source, reference), "a different model"),
        ((model, other_source, reference), "different input"),
        (
            (model, source, reference, "--skip-layers", 0.9),
            "no --skip-layers, and this run has --skip-layers 0.9",
        ),
        ((model, source, reference, "--kv-type", "q8_0"), "--kv-type"),
        ((model, source, source), "is the input"),
        ((model, source, tmp_path / "new", "--stop", "x" * 300), "Every request would fail"),
    ):
        assert reason in batch(*arguments, *OPTIONS, status=1).stderr
    assert reference.read_bytes() == output_before
    assert source.read_bytes() == source_before
    assert not (tmp_path / "new").exists()


def test_a_second_job_is_refused(model, source, tmp_path):
    out = tmp_path / "out"
    with started(model, source, out, *OPTIONS, "--max-seqs", 1) as process:
        wait_for_rows(process, out, 1)
        process.send_signal(signal.SIGSTOP)
        assert "Another job is writing" in batch(model, source, out, *OPTIONS, status=1).stderr


def test_a_terminal_gets_a_bar_and_ray_is_not_imported(model, tmp_path):
    (tmp_path / "ray.py").write_text("raise SystemExit('imported')")
    source = write_lines(tmp_path / "in.jsonl", prompts(40))
    program, *arguments = command(model, source, tmp_path / "out")
    environment = os.environ | {"TERM": "xterm", "PYTHONPATH": str(tmp_path)}
    with pexpect.spawn(
        program, arguments, cwd=ROOT, env=environment, encoding="utf-8", timeout=600
    ) as terminal:
        shown = terminal.read()
    assert terminal.exitstatus == 0, shown
    assert re.search(r"━.*40/40 rows, [\d,.]+ tok/s, 0:00:00 left", shown), shown

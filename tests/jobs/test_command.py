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
from tests.support.program import ROOT, ntx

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
def whole(model, source):
    """The output of a run that nothing disturbed, and its summary."""
    output = source.with_name("whole.jsonl")
    return output, batch(model, source, output, *OPTIONS, "--json", status=3)


def test_rows_are_what_openais_client_expects(whole):
    found = rows(whole[0])
    assert list(found) == [1, 2, *range(4, len(MIXED) + 1)]
    assert all(list(row) == ["id", "custom_id", "response", "error"] for row in found.values())
    assert (found[1]["custom_id"], found[1]["response"]["status_code"], found[1]["error"]) == (
        "chat",
        200,
        None,
    )
    assert ChatCompletion.model_validate(found[1]["response"]["body"]).usage.completion_tokens == 6
    assert len(Completion.model_validate(found[2]["response"]["body"]).choices) == 2
    errors = {
        line: BatchError.model_validate(row["error"])
        for line, row in found.items()
        if not row["response"]
    }
    assert {
        line: (error.line, found[line]["custom_id"], error.code) for line, error in errors.items()
    } == {
        4: (4, "line-4", "invalid_line"),
        5: (5, None, "duplicate_custom_id"),
        6: (6, "long", "context_length_exceeded"),
        7: (7, "hot", "invalid_request_error"),
    }


def test_the_summary_adds_up(whole):
    output, result = whole
    summary, usages = (
        json.loads(result.stdout),
        [r["response"]["body"]["usage"] for r in rows(output).values() if r["response"]],
    )
    assert (summary["rows"], summary["new_rows"], summary["failed"], summary["energy_wh"]) == (
        127,
        127,
        4,
        None,
    )
    for key in ("prompt_tokens", "completion_tokens"):
        assert summary[key] == sum(usage[key] for usage in usages)
    assert (
        summary["passes"] < 30
        and "123 answered and 4 failed" in result.stderr
        and "Wh" not in result.stderr
    )


def test_answers_are_those_of_generate(model, whole):
    def alone(*arguments):
        return json.loads(ntx("generate", "-m", model, "-n", 6, "--json", *arguments).stdout)[
            "text"
        ]

    assert texts(whole[0])[2] == alone("-p", "Once", "--raw", "--seed", 3)
    assert texts(whole[0])[8] == alone("-p", "Hello", "-t", 0)


def test_kills_and_power_cuts_change_no_answer(model, source, whole, tmp_path):
    out = tmp_path / "out.jsonl"
    for count, stop, tail in (
        (2, signal.SIGKILL, b'{"id": "batch'),
        (20, signal.SIGINT, bytes(4096)),
    ):
        with started(model, source, out, *OPTIONS, "--max-seqs", 1) as process:
            wait_for_rows(process, out, count)
            process.send_signal(stop)
            assert ("same command to resume" in process.stderr.read()) == (stop == signal.SIGINT)
            assert process.wait() in (-signal.SIGKILL, 130)
        out.write_bytes((kept := out.read_bytes()) + tail)
    result = batch(model, source, out, *OPTIONS, "--max-seqs", 7, "--draft", "lookup", status=3)
    assert (
        "half written" in result.stderr
        and out.read_bytes().startswith(kept)
        and texts(out) == texts(whole[0])
    )

    kept = out.read_bytes()
    assert (
        json.loads(batch(model, source, out, *OPTIONS, "--json", status=3).stdout)["new_rows"] == 0
    )
    assert out.read_bytes() == kept


def test_a_full_disk_keeps_whole_rows(model, source, whole, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    result = batch(
        model,
        source,
        out := tmp_path / "out",
        *OPTIONS,
        "--max-seqs",
        8,
        status=1,
        preexec_fn=limit,
    )
    assert "same command to resume" in result.stderr and 10 < len(rows(out)) < 60
    batch(model, source, out, *OPTIONS, status=3)
    assert texts(out) == texts(whole[0])


def test_without_a_seed_lines_differ_and_a_resume_does_not(model, tmp_path):
    source, out = write_lines(tmp_path / "in.txt", ["Same"] * 6), tmp_path / "out"
    batch(model, source, out, "-n", 12, "-t", 5)
    first = texts(out)
    out.write_bytes(out.read_bytes()[:-1500])
    batch(model, source, out, "-n", 12, "-t", 5)
    assert texts(out) == first and len(set(first.values())) == 6
    assert rows(out)[1]["response"]["body"]["object"] == "chat.completion"


def test_refusals_change_nothing(model, other_model, source, whole, tmp_path):
    out, before = whole[0], (whole[0].read_bytes(), source.read_bytes())
    for arguments, reason in (
        ((other_model, source, out), "a different model"),
        ((model, write_lines(tmp_path / "in.jsonl", MIXED[:-1]), out), "different input"),
        (
            (model, source, out, "--skip-layers", 0.9),
            "no --skip-layers, and this run has --skip-layers 0.9",
        ),
        ((model, source, out, "--kv-type", "q8_0"), "--kv-type"),
        ((model, source, source), "is the input"),
        ((model, source, tmp_path / "new", "--stop", "x" * 300), "Every request would fail"),
    ):
        assert reason in batch(*arguments, *OPTIONS, status=1).stderr
    assert (out.read_bytes(), source.read_bytes()) == before and not (tmp_path / "new").exists()


def test_a_second_job_is_refused(model, source, tmp_path):
    with started(model, source, out := tmp_path / "out", *OPTIONS, "--max-seqs", 1) as process:
        wait_for_rows(process, out, 1)
        process.send_signal(signal.SIGSTOP)
        assert "Another job is writing" in batch(model, source, out, *OPTIONS, status=1).stderr


def test_a_terminal_gets_a_bar_and_ray_is_not_imported(model, tmp_path):
    (tmp_path / "ray.py").write_text("raise SystemExit('imported')")
    program, *arguments = command(
        model, write_lines(tmp_path / "in.jsonl", prompts(40)), tmp_path / "out"
    )
    environment = os.environ | {"TERM": "xterm", "PYTHONPATH": str(tmp_path)}
    with pexpect.spawn(
        program, arguments, cwd=ROOT, env=environment, encoding="utf-8", timeout=600
    ) as terminal:
        shown = terminal.read()
    assert terminal.exitstatus == 0 and re.search(
        r"━.*40/40 rows, [\d,.]+ tok/s, 0:00:00 left", shown
    ), shown

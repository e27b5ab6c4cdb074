"""These tests use the Python API as a program would."""

import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from ntx_gds import LLM, NtxError, SamplingParams
from ntx_gds.runner.model_runner import ModelRunner
from tests.support.program import ntx

PARAMS = SamplingParams(seed=3, max_tokens=12)
PROMPTS = ["Once upon a time", "Once upon a hill", "x"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lyon"]}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(small):
    with LLM(small, context=128, max_seqs=2, backend="cpu") as loaded:
        yield loaded


def user(text):
    """Returns a conversation of one message from the user."""
    return [{"role": "user", "content": text}]


def test_one_many_and_streamed_agree_with_the_command_line(llm, small):
    first_prompt = PROMPTS[0]
    completions = llm.generate(PROMPTS, PARAMS)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        assert llm.generate(prompt, PARAMS).tokens == completion.tokens
    assert "".join(llm.stream(first_prompt, PARAMS)) == completions[0].text

    chats = llm.chat([user(prompt) for prompt in PROMPTS], PARAMS)
    assert llm.chat(user(first_prompt), PARAMS).text == chats[0].text
    assert "".join(llm.stream(user(first_prompt), PARAMS)) == chats[0].text

    command = ["generate", "-m", small, "-p", first_prompt, "-n", 12, "--seed", 3, "--json"]
    for completion, options in [(completions[0], ["--raw"]), (chats[0], [])]:
        printed = json.loads(ntx(*command, *options).stdout)
        assert completion.text == printed["text"]
        assert completion.tokens == printed["tokens"]
        assert completion.prompt_tokens == printed["stats"]["prompt_tokens"]


def test_each_prompt_may_have_its_own_params(llm):
    limits = [0, 2, 5]
    params = [SamplingParams(temperature=0, max_tokens=limit) for limit in limits]
    completions = llm.generate(PROMPTS, params)
    assert [len(completion.tokens) for completion in completions] == limits
    assert {completion.finish_reason for completion in completions} == {"length"}
    assert llm.generate([]) == []


def test_threads_and_unfinished_streams_share_the_engine(llm):
    expected = [completion.text for completion in llm.generate(PROMPTS, PARAMS)]
    paused = llm.stream(PROMPTS[0], PARAMS)
    abandoned = llm.stream("y", SamplingParams(seed=1))
    first_piece = next(paused)
    next(abandoned)
    abandoned.close()

    with ThreadPoolExecutor(3) as threads:
        texts = list(threads.map(lambda prompt: llm.generate(prompt, PARAMS).text, PROMPTS))
    assert texts == expected
    assert first_piece + "".join(paused) == expected[0]


def test_ctrl_c_during_a_pass_leaves_the_model_usable(llm, monkeypatch):
    expected = llm.generate(PROMPTS[0], PARAMS).text
    real_forward = ModelRunner.forward

    def interrupted_forward(*arguments):
        monkeypatch.undo()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        real_forward(*arguments)

    monkeypatch.setattr(ModelRunner, "forward", interrupted_forward)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, PARAMS)
    assert llm.generate(PROMPTS[0], PARAMS).text == expected


@pytest.mark.slow
def test_a_schema_is_enforced_here_and_by_generate(llm, small, tmp_path):
    completion = llm.generate("x", SamplingParams(seed=0, json_schema=SCHEMA))
    jsonschema.validate(json.loads(completion.text), SCHEMA)

    command = ["generate", "-m", small, "-p", "x", "--seed", 0, "--json-schema"]
    plain = ntx(*command, json.dumps(SCHEMA)).stdout
    jsonschema.validate(json.loads(plain), SCHEMA)

    schema_file = tmp_path / "schema.json"
    schema_file.write_text(json.dumps(SCHEMA), "utf-8-sig")
    assert ntx(*command, schema_file, "--draft", "self", "--tree-nodes", 6).stdout == plain

    for bad_schema, cause in (
        ("{oops", "not valid JSON"),
        (tmp_path / "none", "cannot read"),
        ('{"type": 7}', "schema"),
    ):
        assert cause in ntx(*command, bad_schema, succeeds=False).stderr


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.generate("long " * 200), "no room"),
        (lambda llm: llm.generate([user("x")]), "Give strings"),
        (lambda llm: llm.chat("hello"), "list of messages"),
        (lambda llm: llm.generate(PROMPTS, [PARAMS]), "3 prompts"),
        (lambda llm: SamplingParams(max_tokens=-1), "max_tokens"),
        (lambda llm: SamplingParams(top_p=2), "top-p"),
        (lambda llm: LLM("nowhere.gguf", backend="gpu"), "auto, cuda, cpu"),
    ],
)
def test_bad_arguments_are_named(llm, call, cause):
    with pytest.raises(NtxError, match=cause):
        call(llm)


def test_leaving_the_block_frees_the_device_and_so_does_a_failure(small, monkeypatch):
    closed_runners = []
    real_close = ModelRunner.close

    def recording_close(runner):
        closed_runners.append(runner)
        real_close(runner)

    monkeypatch.setattr(ModelRunner, "close", recording_close)
    with LLM(small, context=64, backend="cpu") as exited:
        assert not closed_runners

    failing = LLM(small, context=64, backend="cpu")
    monkeypatch.setattr(ModelRunner, "forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        failing.generate("x")

    assert len(closed_runners) == 2
    for closed_llm in (exited, failing):
        with pytest.raises(NtxError, match="closed"):
            closed_llm.generate("x")


FORGETFUL_PROGRAM = """
import gc, sys, threading
from concurrent.futures import ThreadPoolExecutor
from ntx_gds import LLM
from ntx_gds.runner.model_runner import ModelRunner

real_close = ModelRunner.close
real_start = threading.Thread.start

def close_and_print(runner):
    real_close(runner)
    print("freed", end=" ")

def collect_and_start(thread):
    gc.collect()
    real_start(thread)

ModelRunner.close = close_and_print
kept = LLM(sys.argv[1], context=64, backend="cpu")
forgotten = LLM(sys.argv[1], context=64, backend="cpu")

# One model, and an unfinished stream of the other, are left in a cycle for the collector.
gc.disable()
stream = kept.stream("x")
next(stream)
cycle = [forgotten, stream]
cycle.append(cycle)
del forgotten, stream, cycle

# `submit` starts its thread with its locks held, so the collector runs under those locks.
threading.Thread.start = collect_and_start
ThreadPoolExecutor(1).submit(int).result()
"""


def test_a_forgotten_model_is_freed_wherever_the_collector_runs_or_at_exit(small):
    command = [sys.executable, "-c", FORGETFUL_PROGRAM, small]
    program = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert program.stderr == ""
    assert program.returncode == 0
    assert program.stdout.count("freed") == 2

"""The Python API, as a program would use it."""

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
    return [{"role": "user", "content": text}]


def test_one_many_and_streamed_agree_with_the_command_line(llm, small):
    many = llm.generate(PROMPTS, PARAMS)
    assert [llm.generate(prompt, PARAMS).tokens for prompt in PROMPTS] == [
        each.tokens for each in many
    ]
    assert "".join(llm.stream(PROMPTS[0], PARAMS)) == many[0].text
    chats = llm.chat([user(prompt) for prompt in PROMPTS], PARAMS)
    assert (
        llm.chat(user(PROMPTS[0]), PARAMS).text
        == "".join(llm.stream(user(PROMPTS[0]), PARAMS))
        == chats[0].text
    )
    for answer, raw in (many[0], ["--raw"]), (chats[0], []):
        printed = json.loads(
            ntx(
                "generate", "-m", small, "-p", PROMPTS[0], "-n", 12, "--seed", 3, "--json", *raw
            ).stdout
        )
        assert (answer.text, answer.tokens) == (printed["text"], printed["tokens"])
        assert answer.prompt_tokens == printed["stats"]["prompt_tokens"]


def test_each_prompt_may_have_its_own_settings(llm):
    answers = llm.generate(
        PROMPTS, [SamplingParams(temperature=0, max_tokens=n) for n in (0, 2, 5)]
    )
    assert [(len(each.tokens), each.finish_reason) for each in answers] == [
        (n, "length") for n in (0, 2, 5)
    ]
    assert llm.generate([]) == []


def test_threads_and_unfinished_streams_share_the_engine(llm):
    expected = [each.text for each in llm.generate(PROMPTS, PARAMS)]
    paused, abandoned = llm.stream(PROMPTS[0], PARAMS), llm.stream("y", SamplingParams(seed=1))
    first = next(paused)
    next(abandoned)
    abandoned.close()
    with ThreadPoolExecutor(3) as threads:
        assert (
            list(threads.map(lambda prompt: llm.generate(prompt, PARAMS).text, PROMPTS)) == expected
        )
    assert first + "".join(paused) == expected[0]


def test_ctrl_c_during_a_pass_leaves_the_model_usable(llm, monkeypatch):
    expected, forward = llm.generate(PROMPTS[0], PARAMS).text, ModelRunner.forward

    def interrupted(*arguments):
        monkeypatch.undo()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        forward(*arguments)

    monkeypatch.setattr(ModelRunner, "forward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, PARAMS)
    assert llm.generate(PROMPTS[0], PARAMS).text == expected


def test_a_schema_is_enforced_here_and_by_generate(llm, small, tmp_path):
    jsonschema.validate(
        json.loads(llm.generate("x", SamplingParams(seed=0, json_schema=SCHEMA)).text), SCHEMA
    )
    (file := tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    command = "generate", "-m", small, "-p", "x", "--seed", 0, "--json-schema"
    plain = ntx(*command, json.dumps(SCHEMA)).stdout
    jsonschema.validate(json.loads(plain), SCHEMA)
    assert ntx(*command, file, "--draft", "self", "--tree-nodes", 6).stdout == plain
    for bad, cause in (
        ("{oops", "not valid JSON"),
        (tmp_path / "none", "cannot read"),
        ('{"type": 7}', "schema"),
    ):
        assert cause in ntx(*command, bad, succeeds=False).stderr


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
    closed, close = [], ModelRunner.close
    monkeypatch.setattr(ModelRunner, "close", lambda runner: (closed.append(runner), close(runner)))
    with LLM(small, context=64, backend="cpu") as first:
        assert not closed
    failing = LLM(small, context=64, backend="cpu")
    monkeypatch.setattr(ModelRunner, "forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        failing.generate("x")
    assert len(closed) == 2
    for each in first, failing:
        with pytest.raises(NtxError, match="closed"):
            each.generate("x")


FORGETFUL = """
import gc, sys, threading
from concurrent.futures import ThreadPoolExecutor
from ntx_gds import LLM
from ntx_gds.runner.model_runner import ModelRunner

close, start = ModelRunner.close, threading.Thread.start
ModelRunner.close = lambda runner: (close(runner), print("freed", end=" "))
kept, *garbage = (LLM(sys.argv[1], context=64, backend="cpu") for _ in range(2))
gc.disable()
garbage += [stream := kept.stream("x"), garbage]
next(stream)
del garbage, stream
threading.Thread.start = lambda thread: (gc.collect(), start(thread))  # which `submit` calls with its locks held
ThreadPoolExecutor(1).submit(int).result()
"""


def test_a_forgotten_model_is_freed_wherever_the_collector_runs_or_at_exit(small):
    program = subprocess.run(
        [sys.executable, "-c", FORGETFUL, small], capture_output=True, text=True, timeout=120
    )
    assert (program.returncode, program.stdout.count("freed"), program.stderr) == (0, 2, "")

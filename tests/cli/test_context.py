"""Checks the context that each frontend takes, and follows its advice for a prompt too long."""

import json
import logging
import re
from contextlib import closing, contextmanager
from unittest.mock import patch

import openai
import pytest
from typer.testing import CliRunner

from ntx_gds import LLM, NtxError, SamplingParams, runtime
from ntx_gds.cli.app import build_app
from ntx_gds.runner.model_runner import ModelRunner
from tests.support.batch_jobs import rows, texts, write_lines
from tests.support.scripted import write_scripted
from tests.support.server import CHAT, JSON, Server, user
from tests.support.tiny import write_tiny

MILLION = 1 << 20
WIDE_TRAINED = 1536
TIGHT_VRAM = "10MiB"  # This holds the KV cache of under 1,000 tokens of the wide model.
LONG_PROMPT = "x" * 1000
IN_RAM = "The KV cache does not fit in VRAM"


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "endless.gguf"
    return write_scripted(path, ["Tick", "Tock"], endless=True, context=MILLION)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Gives a model whose KV cache takes 8 KiB a token, so that it outweighs the weights."""
    path = tmp_path_factory.mktemp("model") / "wide.gguf"
    sizes = {"n_embd": 64, "heads": 2, "kv_heads": 2, "head_dim": 128, "n_ff": 64}
    return write_tiny(path, layers=8, context=WIDE_TRAINED, **sizes)


@contextmanager
def refused_before_loading(pattern):
    loading = patch.object(ModelRunner, "__init__", side_effect=AssertionError("It has loaded."))
    with loading, pytest.raises(NtxError, match=pattern) as raised:
        yield raised


def run(command, model, *flags, stdin="", status=0):
    """Runs a command in this process. An NtxError is raised, and not printed."""
    words = [str(word) for word in [command, "-m", model, "--backend", "cpu", *flags]]
    result = CliRunner().invoke(build_app(words), words, stdin, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def chat(model, lines, *flags):
    """Runs a chat of these lines. The runner's own stdin cannot be read as a pipe is."""
    with patch("ntx_gds.cli.chat.command.read_stdin_lines", lambda: iter(lines)):
        return run("chat", model, *flags)


def generate(model, prompt, *flags):
    return run("generate", model, "-p", prompt, "--raw", "-t", 0, "--json", *flags)


def tokens_of(result):
    return json.loads(result.stdout)["tokens"]


def advised_flags(message):
    """Returns the -c and the --vram that a refusal advises, each with its value."""
    context = re.search(r"fits with (-c \d+)", message)[1]
    vram = re.search(r"With (--vram \d+MiB)", message)[1]
    return context.split(), vram.split()


def test_the_default_is_the_trained_length(endless):
    result = generate(endless, "x" * 4100, "-n", 2)
    assert f"Context: {MILLION} tokens, the model's trained length." in result.stderr
    assert json.loads(result.stdout)["text"] == "TickTock"


def test_an_answer_that_never_ends_meets_a_default_limit(endless, monkeypatch):
    monkeypatch.setattr(runtime, "DEFAULT_ANSWER_TOKENS", 6)
    warning = "it has 6 tokens, which is the default limit. Raise -n."
    result = generate(endless, "x")
    assert len(tokens_of(result)) == 6
    assert warning in result.stderr
    assert warning in chat(endless, ["x"]).stderr
    with LLM(endless, backend="cpu") as llm:
        assert llm.context == MILLION
        assert len(llm.generate("x").tokens) == 6
        assert len(llm.generate("x", SamplingParams(max_tokens=9)).tokens) == 9

    assert len(tokens_of(generate(endless, "x", "-n", 9))) == 9
    assert len(tokens_of(generate(endless, "x", "-c", 12))) == 11


def test_a_prompt_beyond_a_given_context_is_told_its_size(endless):
    with refused_before_loading(r"has 20000 tokens.*It fits with -c 22528\.$"):
        generate(endless, "x" * 20_000, "-c", 64, "-n", 2000)


def test_a_prompt_beyond_the_trained_length_is_told_so(wide):
    with refused_before_loading(f"fits with -c 3072.*trained on only {WIDE_TRAINED}"):
        generate(wide, "x" * 2000)


def test_generate_refuses_what_vram_cannot_hold_and_its_advice_works(wide):
    with refused_before_loading("has 1000 tokens") as raised:
        generate(wide, LONG_PROMPT, "-n", 4, "--vram", TIGHT_VRAM)
    context, vram = advised_flags(str(raised.value))

    in_ram = generate(wide, LONG_PROMPT, "-n", 4, *context, "--vram", TIGHT_VRAM)
    in_vram = generate(wide, LONG_PROMPT, "-n", 4, *context, *vram)
    assert IN_RAM in in_ram.stderr
    assert IN_RAM not in in_vram.stderr
    assert json.loads(in_ram.stdout)["logprobs"] == json.loads(in_vram.stdout)["logprobs"]


def test_chat_refuses_what_vram_cannot_hold_and_its_advice_works(wide):
    flags = ["-n", 16, "--vram", TIGHT_VRAM]
    assert "the most that fits in VRAM" in chat(wide, [], *flags).stderr
    with pytest.raises(NtxError, match="no room for an answer") as raised:
        chat(wide, [LONG_PROMPT], *flags)
    context, _ = advised_flags(str(raised.value))

    result = chat(wide, [LONG_PROMPT, "More"], *flags, *context)
    assert IN_RAM in result.stderr
    assert re.search(r"prompt \d\d new, 10\d\d cached", result.stderr)


def test_llm_refuses_what_vram_cannot_hold_and_its_advice_works(wide, caplog):
    caplog.set_level(logging.INFO, "ntx_gds")
    params = SamplingParams(max_tokens=2, temperature=0)
    with LLM(wide, backend="cpu", vram=TIGHT_VRAM, max_seqs=2) as llm:
        assert f"Context: {llm.context} tokens, the most that fits in VRAM" in caplog.text
        with pytest.raises(NtxError, match=r'`context=1024`.*`vram="\d+MiB"`'):
            llm.generate(LONG_PROMPT, params)
    with LLM(wide, backend="cpu", vram=TIGHT_VRAM, max_seqs=2, context=1024) as llm:
        assert IN_RAM in caplog.text
        assert len(llm.generate(LONG_PROMPT, params).tokens) == 2


def test_batch_keeps_the_kv_cache_of_a_long_request_in_ram_or_fails_only_that(wide, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}, {"prompt": LONG_PROMPT}])
    job = [source, "-n", 4, "-t", 0, "--vram", TIGHT_VRAM]
    assert IN_RAM in run("batch", wide, *job, "-o", tmp_path / "whole").stderr

    out = tmp_path / "out"
    result = run("batch", wide, *job, "-o", out, "--ram", "4MiB", status=3)
    assert "which memory cannot hold" in result.stderr
    assert texts(out)[2] == "context_length_exceeded"
    context, _ = advised_flags(rows(out)[2]["error"]["message"])
    assert IN_RAM in run("batch", wide, *job, "-o", out, *context).stderr
    assert texts(out) == texts(tmp_path / "whole")


@pytest.mark.slow
def test_perplexity_and_bench_keep_a_large_kv_cache_in_ram(wide):
    def measure(command, *flags):
        flags = [*flags, "-c", 1200, "--json"]
        in_ram = run(command, wide, *flags, "--vram", TIGHT_VRAM, stdin="x" * 1200)
        assert IN_RAM in in_ram.stderr
        in_vram = run(command, wide, *flags, stdin="x" * 1200)
        return json.loads(in_ram.stdout), json.loads(in_vram.stdout)

    in_ram, in_vram = measure("perplexity")
    assert in_ram == in_vram

    in_ram, in_vram = measure("bench", "-p", 0, "-n", 2, "-d", 1000, "-r", 1)
    assert in_ram["results"][0]["logits_hash"] == in_vram["results"][0]["logits_hash"]


def model_card(server):
    return json.loads(server.request("GET", "/v1/models")[1])["data"][0]


@pytest.mark.slow
def test_serve_refuses_what_vram_cannot_hold_and_its_advice_works(wide, tmp_path):
    flags = ["--vram", TIGHT_VRAM, "--max-seqs", 2]
    (tmp_path / "load").touch()  # Both answers must come while the weights still load.
    with closing(Server(tmp_path, wide, *flags)) as server:
        card = model_card(server)
        with pytest.raises(openai.BadRequestError) as raised:
            server.chat(LONG_PROMPT, max_tokens=2)
        tokens = card["max_model_len"]
        assert f"Context: {tokens} tokens, the most that fits in VRAM" in server.log
    assert card["context_source"] == "memory"
    assert card["meta"] == {"n_ctx": tokens, "n_ctx_train": WIDE_TRAINED}
    assert raised.value.code == "context_length_exceeded"
    assert f"maximum context length is {tokens} tokens" in raised.value.message

    (tmp_path / "load").unlink()
    context, _ = advised_flags(raised.value.message)
    with closing(Server(tmp_path, wide, *flags, *context)) as server:
        assert server.chat(LONG_PROMPT, max_tokens=2).usage.completion_tokens == 2
        assert model_card(server)["context_source"] == "option"
        assert IN_RAM in server.log


@pytest.mark.slow
def test_the_limit_on_a_body_grows_with_the_context(endless, tmp_path):
    body = json.dumps({"messages": user("Hi"), "max_tokens": 1})
    too_large = JSON | {"content-length": str(16 * MILLION + 1)}
    with closing(Server(tmp_path, endless, "--max-seqs", 1)) as server:
        assert model_card(server)["context_source"] == "trained"
        assert server.request("POST", CHAT, body.ljust(16 * MILLION), JSON)[0] == 200
        assert server.request("POST", CHAT, None, too_large)[0] == 413

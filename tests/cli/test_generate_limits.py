"""Runs `generate` with JSON schemas, and `generate` and `chat` with prompts that cannot fit."""

import json
import sys

import pytest
from typer.testing import CliRunner

from ntx_gds.cli.app import build_app
from ntx_gds.errors import NtxError
from ntx_gds.tokenizer.byte_bpe import ByteBPE
from tests.support.scripted import write_scripted

SCHEMA = '{"const": "a long answer"}'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("model") / "m.gguf", ["Yes!"])


def generate_json(model, schema, *flags):
    """Runs the command in this process. An NtxError is raised, and not printed."""
    arguments = ["generate", "-m", model, "--backend", "cpu", "-p", "x", "--raw", "-t", 0]
    arguments = [str(argument) for argument in [*arguments, "--json-schema", schema, *flags]]
    return CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False)


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [(["-n", 3], "Raise -n"), (["-c", 4], "Raise -c"), (["--stop", "long"], "Drop --stop")],
)
def test_json_that_was_cut_short_is_printed_and_fails(model, flags, remedy):
    result = generate_json(model, SCHEMA, *flags)
    assert result.exit_code == 3
    assert result.stdout.startswith('"a')
    assert "answer" not in result.stdout
    assert remedy in result.stderr.splitlines()[-1]

    as_json = generate_json(model, SCHEMA, *flags, "--json")
    assert as_json.exit_code == 3
    assert json.loads(as_json.stdout)["finish_reason"] == "length"


def test_json_that_ends_at_the_limit_succeeds(model):
    tokens = json.loads(generate_json(model, SCHEMA, "--json").stdout)["tokens"]
    result = generate_json(model, SCHEMA, "-n", len(tokens))
    assert result.exit_code == 0
    assert json.loads(result.stdout) == "a long answer"


def test_openais_wrapper_is_enforced(model):
    wrapped = '{"name": "a", "strict": true, "schema": {"enum": ["yes", "no"]}}'
    assert json.loads(generate_json(model, wrapped, "-n", 20).stdout) in ("yes", "no")


@pytest.mark.parametrize("schema", ['{"age": "integer"}', '{"type": "whole number"}'])
def test_a_non_schema_is_refused_before_the_model_is_opened(tmp_path, schema):
    with pytest.raises(NtxError, match="^--json-schema: "):
        generate_json(tmp_path / "absent.gguf", schema)


@pytest.fixture
def split_lengths(monkeypatch):
    """Records the length of each word that the tokenizer splits off a text."""
    lengths = []
    pre_tokenize = ByteBPE.pre_tokenize

    def recording_pre_tokenize(*arguments, **options):
        for word in pre_tokenize(*arguments, **options):
            lengths.append(len(word))
            yield word

    monkeypatch.setattr(ByteBPE, "pre_tokenize", recording_pre_tokenize)
    return lengths


@pytest.mark.parametrize("command", ["generate -f FILE", "generate --raw", "chat"])
def test_a_huge_prompt_is_refused_without_being_tokenized(
    model, split_lengths, tmp_path, monkeypatch, command
):
    source_code = "value = compute(value, 17); " * 540_000  # This is 15 MB.
    path = tmp_path / "code"
    path.write_text(source_code)
    arguments = [str(path) if word == "FILE" else word for word in command.split()]
    arguments += ["-m", str(model), "--backend", "cpu", "-c", "4096"]

    with path.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        with pytest.raises(NtxError, match=r"at least \d+ tokens.*context of 4096.*-c"):
            build_app(arguments)(arguments)
    assert sum(split_lengths) < len(source_code) // 100

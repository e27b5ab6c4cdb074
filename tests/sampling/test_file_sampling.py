"""A model's file recommends sampling, which ranks below flags and above our defaults."""

import json

import numpy as np
import pytest

from ntx_gds import LLM, NtxError, SamplingParams
from ntx_gds.report import Reporter
from ntx_gds.sampling.file_sampling import read_file_sampling
from tests.support.chat_models import FAMILIES, write_family
from tests.support.program import ntx


class Reports(Reporter):
    def __init__(self):
        self.notes = []
        self.warnings = []

    def note(self, message):
        self.notes.append(message)

    def warn(self, message):
        self.warnings.append(message)


def sampling_keys(**values):
    return {f"general.sampling.{name}": value for name, value in values.items()}


@pytest.fixture(scope="module")
def greedy_model(tmp_path_factory):
    """This model's file asks for top-k 1, and has a top-p that cannot be used."""
    path = tmp_path_factory.mktemp("file_sampling") / "greedy.gguf"
    return write_family(path, *FAMILIES["plain"], metadata=sampling_keys(top_k=1, top_p=7.0))


def run(command, model, *flags):
    return ntx(command, "-m", model, "-c", 128, "-n", 12, *flags, stdin="Hi\n")


def test_every_key_is_read_but_those_that_a_flag_sets():
    metadata = sampling_keys(
        temp=float(np.float32(0.6)),
        top_k=20.0,
        top_p=1,
        min_p=0.5,
        penalty_repeat=1.25,
        penalty_last_n=-1,
        xtc_probability=0.75,
        xtc_threshold=0.125,
        sequence="top-k;temperature",
        mirostat=0,
    )
    reports = Reports()
    assert read_file_sampling(metadata, {"min_p": 0.05}, reports) == {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 1.0,
        "repeat_penalty": 1.25,
        "repeat_last_n": -1,
        "xtc_probability": 0.75,
        "xtc_threshold": 0.125,
        "samplers": ("top_k", "temperature"),
    }
    (note,) = reports.notes
    assert "--temperature 0.6, --top-k 20," in note
    assert "--min-p" not in note
    assert not reports.warnings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temp", -1.0),
        ("temp", float("nan")),
        ("temp", 1e300),
        ("temp", "\x1b[2J" * 99),
        ("top_k", 2.5),
        ("top_k", float("inf")),
        ("top_k", True),
        ("top_p", np.arange(99)),
        ("penalty_repeat", 0.0),
        ("sequence", 5),
        ("sequence", ""),
        ("sequence", "k" * 99),
        ("mirostat", 2),
    ],
)
def test_a_bad_value_is_named_and_passed_over(name, value):
    reports = Reports()
    metadata = sampling_keys(min_p=0.25, **{name: value})
    assert read_file_sampling(metadata, {}, reports) == {"min_p": 0.25}
    (warning,) = reports.warnings
    assert name in warning
    assert warning.isprintable()
    assert len(warning) < 200


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_command_takes_the_file_s_values_unless_a_flag_is_given(greedy_model, command):
    greedy = run(command, greedy_model, "--temp", "0")
    from_file = run(command, greedy_model, "--seed", "1")
    from_flag = run(command, greedy_model, "--seed", "1", "--top-k", "40")
    assert from_file.stdout == greedy.stdout != from_flag.stdout
    assert from_file.stderr.count("model's file: --top-k 1.") == 1
    assert "general.sampling.top_p = 7.0" in from_file.stderr
    assert "--top-k" not in from_flag.stderr


def test_the_python_api_does_so_too_and_agrees_with_the_command(greedy_model):
    def answer(**params):
        messages = [{"role": "user", "content": "Hi\n"}]
        return llm.chat(messages, SamplingParams(max_tokens=12, seed=1, **params)).tokens

    flags = ["--seed", "1", "--top-k", "40", "--typical", "0.5", "--samplers", "tky", "--json"]
    from_command = json.loads(run("generate", greedy_model, *flags).stdout)["tokens"]
    with LLM(greedy_model, backend="cpu", context=128) as llm:
        assert answer() == answer(temperature=0) != answer(top_k=40)
        assert answer(top_k=40, typical_p=0.5, samplers=["temp", "top_k", "typ_p"]) == from_command


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"dry_base": 0.5}, "`dry_base=0.5` is out of range"),
        ({"repeat_last_n": 1.5}, "whole number, -1 or more"),
        ({"samplers": ["tfs_z"]}, "`samplers` names 'tfs_z'"),
        ({"dry_sequence_breakers": "\n"}, "list of strings"),
    ],
)
def test_bad_parameters_are_refused_by_their_names(params, words):
    with pytest.raises(NtxError, match=words):
        SamplingParams(**params)

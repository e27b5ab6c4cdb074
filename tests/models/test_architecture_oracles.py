"""Compares the newer architectures' logits with those of llama.cpp and transformers.

The prompts are longer than the sliding windows, the chunks and YaRN's original context.
"""

import math
import subprocess
from collections import defaultdict

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.modelfile.gguf_file import WINDOW_KEY
from tests.support.architectures import SHAPES, VARIANTS, write
from tests.support.backends import load, max_relative_error, random_tokens, run
from tests.support.oracles import llama_cpp, llama_cpp_logits
from tests.support.strict import assert_equals_transformers
from tests.support.tiny import write_tiny
from tests.support.twins import read_layers, twin

PROMPT = "".join(np.random.default_rng(0).choice(list("abcdefgh ijklmnop qrstuvwxyz"), 700))
TOLERANCE = 2e-3


def logits(path, *passes, **options):
    with load(path, context=1024, **options) as runner:
        return run(runner, *passes)


def error_beside_llama_cpp(path, prompt=PROMPT):
    tokens, expected = llama_cpp_logits(path, prompt)
    return max_relative_error(logits(path, tokens[:-1], tokens[-1:])[-1], expected)


def assert_equals_twin(path, shape):
    tokens = random_tokens(600)
    passes = tokens[:590], *([token] for token in tokens[590:])
    assert_equals_transformers(path, twin(path, shape), passes, TOLERANCE)


@pytest.mark.parametrize("name", VARIANTS)
def test_late_logits_equal_llama_cpp(file_of, name):
    assert error_beside_llama_cpp(file_of(name)) < TOLERANCE


@pytest.mark.parametrize("name", VARIANTS)
def test_every_position_equals_transformers(file_of, name):
    assert_equals_twin(file_of(name), VARIANTS[name])


@pytest.mark.parametrize("name", SHAPES)
def test_quantised_weights_equal_transformers(tmp_path, name):
    path = write(tmp_path, name, lambda tensor: Type.MXFP4 if "_exps" in tensor else Type.Q8_0)
    assert_equals_twin(path, SHAPES[name])


@pytest.mark.parametrize("name", SHAPES)
def test_what_llama_quantize_writes_runs(file_of, tmp_path, name):
    out = tmp_path / "q.gguf"
    command = [llama_cpp("llama-quantize"), file_of(name), out, "Q8_0"]
    subprocess.run(command, check=True, capture_output=True)
    assert_equals_twin(out, SHAPES[name])


def test_fused_gate_and_up_and_a_shared_expert_gate_with_two_axes(file_of, tmp_path):
    layers = read_layers(file_of("qwen35moe"))
    extra = {}
    drop = []
    for index in range(4):
        layer = layers[index]
        prefix = f"blk.{index}"
        drop += [f"{prefix}.ffn_gate_exps.weight", f"{prefix}.ffn_up_exps.weight"]
        gate_and_up = [layer["ffn_gate_exps.weight"], layer["ffn_up_exps.weight"]]
        extra[f"{prefix}.ffn_gate_up_exps.weight"] = np.concatenate(gate_and_up, axis=1)
        extra[f"{prefix}.ffn_gate_inp_shexp.weight"] = layer["ffn_gate_inp_shexp.weight"][None]
    path = write(tmp_path, "qwen35moe", extra=extra, drop=drop)
    assert np.array_equal(logits(path, [1, 2, 3]), logits(file_of("qwen35moe"), [1, 2, 3]))
    assert error_beside_llama_cpp(path, PROMPT[:40]) < TOLERANCE


def test_each_expert_has_its_own_scale(tmp_path):
    rng = np.random.default_rng(0)
    scales = {}
    for index in range(4):
        for matrix in ("gate", "up", "down"):
            scales[f"blk.{index}.ffn_{matrix}_exps.scale"] = rng.uniform(0.5, 2, 8)
    path = write(tmp_path, "qwen35moe", extra=scales)
    assert error_beside_llama_cpp(path, PROMPT[:40]) < TOLERANCE


def test_yarn_bounds_in_the_file_are_used_as_transformers_does(tmp_path):
    path = write(tmp_path, "deepseek2", metadata={"deepseek2.rope.scaling.yarn_beta_fast": 1.0})
    model = twin(path, SHAPES["deepseek2"], beta_fast=1.0)
    assert_equals_transformers(path, model, [random_tokens(200)], TOLERANCE)


@pytest.mark.parametrize(
    ("name", "keys", "settings"),
    [
        ("gpt-oss", {"yarn_truncate": None}, {"truncate": False}),
        ("gpt-oss", {"yarn_attn_factor": 1.5}, {"attention_factor": 1.5}),
        ("gpt-oss", {"yarn_attn_factor": 1 / (1 + 0.1 * math.log(8))}, {"attention_factor": 1.0}),
        ("deepseek2", {"yarn_truncate": False}, {"truncate": False}),
        (
            "gpt-oss",
            {"yarn_attn_factor": 1.2, "yarn_ext_factor": 1.0},
            {"attention_factor": 1.2 * (1 + 0.1 * math.log(8))},
        ),
        ("deepseek2", {"yarn_attn_factor": 1.5}, {"attention_factor": 1.5}),
    ],
)
def test_yarn_follows_the_makers_and_not_llama_cpp(file_of, tmp_path, name, keys, settings):
    metadata = {f"{name}.rope.scaling.{key}": value for key, value in keys.items()}
    path = write(tmp_path, name, metadata=metadata)
    tokens = random_tokens(200)
    assert_equals_transformers(path, twin(path, SHAPES[name], **settings), [tokens], TOLERANCE)
    errors = list(map(max_relative_error, logits(path, tokens), logits(file_of(name), tokens)))
    assert np.median(errors) > 2 * TOLERANCE


def test_an_attn_factor_of_1_leaves_yarn_as_it_is(file_of, tmp_path):
    path = write(tmp_path, "gpt-oss", metadata={"gpt-oss.rope.scaling.yarn_attn_factor": 1.0})
    tokens = random_tokens(20)
    assert np.array_equal(logits(path, tokens), logits(file_of("gpt-oss"), tokens))


def test_kv_that_was_stored_under_other_arithmetic_has_another_key(file_of, tmp_path):
    def key_of(path):
        """Returns what keys the model's pages on disk, apart from its file."""
        with load(path) as runner:
            return runner.kv.identity_with("the same file")

    def llama(**metadata):
        return write_tiny(tmp_path / "llama.gguf", layers=1, metadata=metadata)

    published = write(tmp_path, "gpt-oss", metadata={"gpt-oss.rope.scaling.yarn_truncate": None})
    assert key_of(published) != key_of(file_of("gpt-oss"))
    assert key_of(llama(**{"llama.attention.sliding_window": 20})) != key_of(llama())
    assert key_of(llama(**{WINDOW_KEY: 20})) == key_of(llama())  # It never ran past its window.


_UNSCALED_WEIGHTS = {"expert_weights_scale": 1.0, "expert_weights_norm": False}
OTHER_SETTINGS = {
    "qwen35": {"rope.dimension_count": 32, "rope.freq_base": 1e4},
    "qwen35moe": {"expert_used_count": 2},
    "gpt-oss": {
        "attention.sliding_window": 21,
        "attention.sliding_window_pattern": 4,
        "rope.scaling.factor": 4.0,
    },
    "glm4moe": {"rope.dimension_count": 64, "expert_group_count": 2} | _UNSCALED_WEIGHTS,
    "deepseek2": {"expert_group_used_count": 3, "rope.scaling.yarn_log_multiplier": 0.07}
    | _UNSCALED_WEIGHTS,
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_comparisons_would_notice_any_setting_or_vector(file_of, tmp_path, name):
    """Each change must move a tenth of the positions, which a router's near tie cannot explain."""
    changes = []
    for key, value in OTHER_SETTINGS[name].items():
        changes.append({"metadata": {f"{name}.{key}": value}})

    # One change flattens a norm or a bias to its mean, in all layers that have it.
    layers = read_layers(file_of(name))
    flattened = defaultdict(dict)
    for index in range(SHAPES[name].layers):
        for tensor, values in layers[index].items():
            if values.ndim == 1 or tensor.endswith("bias"):
                flattened[tensor][f"blk.{index}.{tensor}"] = np.full_like(values, values.mean())
    changes += [{"extra": tensors} for tensors in flattened.values()]

    tokens = random_tokens(150)
    expected = logits(file_of(name), tokens)
    for change in changes:
        actual = logits(write(tmp_path, name, **change), tokens)
        errors = list(map(max_relative_error, actual, expected))
        assert np.quantile(errors, 0.9) > 2 * TOLERANCE, [list(keys) for keys in change.values()]

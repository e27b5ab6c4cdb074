"""Compares our logits, text and perplexity with those of llama.cpp and transformers."""

import json
import re
import subprocess
from pydoc_data.topics import topics

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader
from gguf.quants import dequantize

from ntx_gds.hub.convert.convert import convert
from ntx_gds.report import Reporter
from tests.support.backends import load, max_relative_error, random_tokens, run
from tests.support.hf_models import GRANITE_SETTINGS, MOE_SETTINGS, save_model
from tests.support.oracles import llama_cpp, llama_cpp_logits
from tests.support.program import ntx
from tests.support.strict import assert_equals_transformers, assert_rows_close
from tests.support.tiny import write_tiny

LONG_PROMPT = "".join(np.random.default_rng(0).choice(list("abcdefgh ijklmnop qrstuvwxyz"), 900))
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 256}
LINEAR_LAYERS = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
SCALES = {
    f"blk.{layer}.{name}.{suffix}": np.array([0.5 + 0.2 * index])
    for layer in range(3)
    for index, name in enumerate(LINEAR_LAYERS)
    for suffix in ("scale", "input_scale")
}
VARIANTS = {
    "llama": {},
    "tied": {"tied": True},
    "llama3-rope": {"rope_freqs": True},
    "linear-rope": {
        "metadata": {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 2.0}
    },
    "qwen2": {"arch": "qwen2"},
    "qwen3": {"arch": "qwen3", "head_dim": 128},
    "yarn": {
        "arch": "qwen3",
        "metadata": {f"qwen3.rope.scaling.{key}": value for key, value in YARN.items()},
    },
    "scale-tensors": {"extra": SCALES},
    "granite": {"arch": "granite", "metadata": {"granite.attention.layer_norm_rms_epsilon": 0.5}},
    "mixtral": {"experts": 4},
    "qwen3moe": {"arch": "qwen3moe", "experts": 12, "experts_used": 3, "n_ff": 64},
    "granitemoe": {"arch": "granitemoe", "experts": 6, "experts_used": 3, "n_ff": 64, "tied": True},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_late_logits_equal_llama_cpp(tmp_path, name):
    path = write_tiny(tmp_path / "m.gguf", **VARIANTS[name])
    tokens, expected = llama_cpp_logits(path, LONG_PROMPT)
    assert len(tokens) > 600
    with load(path, context=1024) as runner:
        assert max_relative_error(run(runner, tokens[:-1], tokens[-1:])[-1], expected) < 1e-2


def test_nvfp4_with_scales_is_near_llama_cpp(tmp_path):
    """llama.cpp rounds NVFP4's activations to 8 bits, so the close checks use an F32 copy."""
    path = write_tiny(
        tmp_path / "m.gguf",
        types=lambda name: Type.NVFP4 if "blk" in name else Type.F32,
        extra=SCALES,
    )
    weights = {
        tensor.name: dequantize(tensor.data, tensor.tensor_type)
        for tensor in GGUFReader(path).tensors
    }
    f32_path = write_tiny(tmp_path / "f32.gguf", extra=weights)
    tokens, their_nvfp4 = llama_cpp_logits(path, LONG_PROMPT[:40])
    _, their_f32 = llama_cpp_logits(f32_path, LONG_PROMPT[:40])
    with load(path) as runner, load(f32_path) as f32_runner:
        ours = run(runner, tokens)
        assert_rows_close(ours, run(f32_runner, tokens), 1e-3)
    assert max_relative_error(ours[-1], their_f32) < 1e-2
    assert max_relative_error(ours[-1], their_nvfp4) < 0.1


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "rope_theta": 1e4,
}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 128}}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
        *(MOE_SETTINGS | GRANITE_SETTINGS).items(),
    ],
)
def test_every_position_equals_transformers(tmp_path, model_type, settings):
    model = save_model(tmp_path / "hf", model_type, **settings)
    tokens = random_tokens(700)
    convert(tmp_path / "hf", tmp_path / "m.gguf", "F32", Reporter())
    assert_equals_transformers(tmp_path / "m.gguf", model, [tokens], 1e-2)


# llama.cpp's threads spin while they wait, which is very slow beside other test workers.
ONE_THREAD = ["-t", "1"]

real_models = pytest.mark.parametrize(
    ("name", "backend"),
    [("smol", "cpu"), pytest.param("smol", "cuda", marks=pytest.mark.gpu), ("granite", "cpu")],
)


@pytest.mark.slow
@real_models
def test_greedy_text_equals_llama_cpp(request, name, backend):
    model = request.getfixturevalue(f"{name}_f16")
    prompt = "The three largest rivers of Europe are"
    ours = ntx(
        "generate", "-m", model, "--raw", "-p", prompt, "-t", 0, "-n", 48, "--json", backend=backend
    )
    flags = ["-n", "48", "--temp", "0", "-no-cnv", "--no-display-prompt", "-c", "512", *ONE_THREAD]
    theirs = subprocess.run(
        [llama_cpp("llama-completion"), "-m", model, "-p", prompt, *flags],
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(ours.stdout)["text"].strip() == theirs.stdout.strip()


@pytest.mark.slow
@real_models
@pytest.mark.timeout(2400)  # llama.cpp takes minutes over Granite.
def test_perplexity_is_within_a_percent_of_llama_cpp(request, name, tmp_path, backend):
    text = tmp_path / "text"
    text.write_text(topics["types"][:20_000])  # Every Python installation has this prose.
    model = request.getfixturevalue(f"{name}_q4km")
    arguments = ["-m", model, "-f", text, "-c", "512", "--chunks", "4"]
    ours = json.loads(ntx("perplexity", *arguments, "--json", backend=backend).stdout)
    for _ in range(3):  # It sometimes exits before its log is written.
        theirs = subprocess.run(
            [llama_cpp("llama-perplexity"), *arguments, *ONE_THREAD],
            capture_output=True,
            text=True,
            check=True,
        )
        found = re.search(r"\[4\]([\d.]+)", theirs.stdout)
        if found:
            break
    assert ours["perplexity"] == pytest.approx(float(found[1]), rel=0.01)

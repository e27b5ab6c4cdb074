"""A key that changes the logits is refused by name, and one that does not is passed over."""

import re

import numpy as np
import pytest

from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.architectures import ARCHITECTURES
from ntx_gds.models.decoder import Decoder
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from tests.support.architectures import SHAPES, write
from tests.support.backends import load, max_relative_error, random_tokens, run
from tests.support.converted import RECIPES, converted_file
from tests.support.editable_model import EditableModel
from tests.support.llama_logits import OTHER_BUILD, llama_cpp_all_logits
from tests.support.oracles import llama_cpp_logits
from tests.support.program import ntx
from tests.support.tiny import write_tiny

PROMPT = "the quick brown fox jumps over the lazy dog, " * 3
_SMALL = {"layers": 2, "n_embd": 64, "heads": 2, "kv_heads": 1, "head_dim": 32, "n_ff": 64}
# These have synthetic files.
WRITTEN_ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen3moe", "granite", "granitemoe", *SHAPES]
# For each of the others, `convert_with` takes this recipe's file from llama.cpp's converter.
CONVERTED_ARCHITECTURES = {
    "smollm3": "smollm3",
    "mistral3": "mistral3",
    "minimax-m2": "minimax-m2",
    "qwen3vl": "qwen3vl",
    "qwen3vlmoe": "qwen3vlmoe",
    "qwen3next": "qwen3next-no-mtp",
    "qwen4exp": "qwen4exp",
    "gemma3": "gemma3",
    "gemma4": "gemma4-moe",
    "glm-dsa": "glm-dsa",
    "glm5-next": "glm5-next",
    "glm5next": "glm5-next",
    "deepseek32": "deepseek32",
    "deepseek4": "converted-deepseek4",
}

# llama.cpp reads these only for other architectures, or only for images and embeddings.
IGNORED = {
    "attention.causal": True,
    "attention.max_alibi_bias": 8.0,
    "attention.clamp_kqv": 0.1,
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 0.5,
    "rope.scaling.alpha": 1000.0,
    "hidden_activation": "gelu",
}


def full_keys(arch, keys):
    """Puts the architecture's name before each key but Prism's."""
    return {
        key if key.startswith("prism") else f"{arch}.{key}": value for key, value in keys.items()
    }


def convert_with(folder, arch, keys, *, steady=False):
    model = EditableModel(converted_file(CONVERTED_ARCHITECTURES[arch], steady=steady))
    model.rename_architecture(arch)
    model.metadata |= full_keys(arch, keys)
    return model.write(folder / f"{arch}.gguf")


def write_with(folder, arch, keys):
    if arch in CONVERTED_ARCHITECTURES:
        return convert_with(folder, arch, keys)
    metadata = full_keys(arch, keys)
    if arch in SHAPES:
        return write(folder, arch, metadata=metadata)
    experts = 4 if arch.endswith("moe") else 0
    return write_tiny(
        folder / f"{arch}.gguf", arch=arch, experts=experts, metadata=metadata, **_SMALL
    )


def assert_refused(path, key):
    with pytest.raises(NtxError, match=re.escape(key)) as caught:
        Decoder(open_gguf(path))
    assert str(path) in str(caught.value)


def assert_equals_llama_cpp(path):
    tokens, expected = llama_cpp_logits(path, PROMPT)
    with load(path, context=256) as runner:
        logits = run(runner, tokens[:-1], tokens[-1:])[-1]
    assert max_relative_error(logits, expected) < 5e-3


def slow_if_converted(arch, *values):
    """Returns a test's case, which has the mark `slow` if its file may have to be converted."""
    marks = [pytest.mark.slow] if arch in CONVERTED_ARCHITECTURES else []
    return pytest.param(arch, *values, marks=marks)


def logits_of_text(path):
    with load(path) as runner:
        return run(runner, random_tokens(60))


def test_every_architecture_has_a_file_here():
    assert {*WRITTEN_ARCHITECTURES, *CONVERTED_ARCHITECTURES} == set(ARCHITECTURES)


@pytest.mark.parametrize("arch", [slow_if_converted(arch) for arch in ARCHITECTURES])
@pytest.mark.parametrize(
    ("key", "value"), [("attention.causal", False), ("prism.hadamard.version", 1)]
)
def test_every_architecture_refuses(tmp_path, arch, key, value):
    assert_refused(write_with(tmp_path, arch, {key: value}), key)


@pytest.mark.parametrize(
    ("arch", "key", "value"),
    [
        ("qwen3", "prism.hadamard.weight_names", ["output.weight"]),
        ("qwen3", "prism.hadamard.sign_values", [1, -1]),
        ("qwen3", "prism.hadamard.tied_output", False),
        ("llama", "attention.causal", "false"),
        ("gpt-oss", "attention.key_length_swa", 32),
        ("gpt-oss", "attention.value_length_swa", 32),
        ("gpt-oss", "rope.dimension_count_swa", 32),
        ("gpt-oss", "rope.scaling.factor", 0.5),
        ("qwen3moe", "expert_weights_scale", 2.5),
        ("qwen35", "rope.dimension_sections", "wide"),
        ("llama", "attention.sliding_window_pattern", 4),
        ("granite", "rope.scaling.finetuned", False),
        ("qwen3moe", "expert_used_count", [1, 2]),
        slow_if_converted("mistral3", "attention.sliding_window_pattern", 4),
        slow_if_converted("minimax-m2", "expert_weights_scale", 2.5),
        slow_if_converted("qwen3vl", "rope.dimension_sections", [4, 4, 4, 4]),
        slow_if_converted("qwen3next", "expert_group_count", 2),
        slow_if_converted("qwen4exp", "rope.dimension_sections", [1, 1, 1, 5]),
        slow_if_converted("gemma3", "attention.key_length_swa", 16),
        slow_if_converted("gemma4", "expert_weights_scale", 2.5),
        slow_if_converted("glm-dsa", "rope.scaling.attn_factor", 1.5),
        slow_if_converted("deepseek32", "rope.scaling.attn_factor", 1.5),
        slow_if_converted("glm5-next", "attention.layer_norm_epsilon", 1e-3),
        slow_if_converted("glm5-next", "trunk_block_count", 45),
        slow_if_converted("glm5-next", "attention.hc.mult", 4),
        slow_if_converted("glm5next", "attention.layer_norm_epsilon", 1e-3),
        slow_if_converted("deepseek4", "expert_gating_func", 2),
    ],
)
def test_a_key_that_is_not_honoured_is_named(tmp_path, arch, key, value):
    assert_refused(write_with(tmp_path, arch, {key: value}), key)


def test_deepseeks_scaling_is_checked_under_its_early_name(tmp_path):
    keys = {"rope.scaling.factor": None, "rope.scaling.type": None, "rope.scale_linear": 4.0}
    assert_refused(write_with(tmp_path, "deepseek2", keys), "rope.scale_linear")


@pytest.mark.parametrize(
    ("arch", "key", "neutral", "other"),
    [
        ("deepseek2", "rope.scaling.attn_factor", 1.0, 1.5),
        ("qwen35", "rope.dimension_sections", [4, 3, 2, 0], [1, 1, 1, 5]),
        ("qwen35", "rope.dimension_sections", [1, 1, 1, 0], [4, 1, 3, 0]),
        ("glm4moe", "rope.dimension_sections", [4, 6, 6, 0], [1, 1, 1, 13]),
    ],
)
def test_a_value_is_refused_just_where_it_changes_llama_cpps_logits(
    tmp_path, arch, key, neutral, other
):
    path = write_with(tmp_path, arch, {key: neutral})
    assert_equals_llama_cpp(path)
    _, neutral_logits = llama_cpp_logits(path, PROMPT)

    path = write_with(tmp_path, arch, {key: other})
    _, other_logits = llama_cpp_logits(path, PROMPT)
    assert max_relative_error(other_logits, neutral_logits) > 0.01
    assert_refused(path, key)


@pytest.mark.parametrize("arch", WRITTEN_ARCHITECTURES)
def test_keys_that_llama_cpp_passes_over_change_nothing(tmp_path, arch):
    if arch == "gpt-oss":
        keys = {"rope.freq_base_swa": 3000.0, "rope.dimension_count_swa": 64}
    elif arch == "llama":  # We apply its window, which llama.cpp passes over.
        keys = {"rope.freq_base_swa": 5.0}
    else:
        keys = {"attention.sliding_window": 4, "rope.freq_base_swa": 5.0}
    assert_equals_llama_cpp(write_with(tmp_path, arch, IGNORED | keys))


@pytest.mark.slow
@pytest.mark.parametrize("arch", CONVERTED_ARCHITECTURES)
def test_nor_do_they_change_a_converted_model(tmp_path, arch):
    keys = IGNORED | {"attention.sliding_window": 4, "rope.freq_base_swa": 5.0}
    if arch.startswith("gemma"):
        del keys["final_logit_softcapping"], keys["rope.freq_base_swa"]
    if arch in ("gemma3", "gemma4", "mistral3", "deepseek4"):
        del keys["attention.sliding_window"]
    plain = convert_with(tmp_path, arch, {}).rename(tmp_path / "plain.gguf")
    path = convert_with(tmp_path, arch, keys)
    assert np.array_equal(logits_of_text(path), logits_of_text(plain))

    is_known = RECIPES[CONVERTED_ARCHITECTURES[arch]].in_build_9222 or OTHER_BUILD
    if is_known and arch != "glm5next":  # Only forks of llama.cpp have that spelling.
        # Build 9222 needs an indexer in every layer of a glm-dsa, as its steady form has.
        plain = convert_with(tmp_path, arch, {}, steady=True).rename(plain)
        path = convert_with(tmp_path, arch, keys, steady=True)
        passes = [random_tokens(60)]
        assert np.array_equal(*(llama_cpp_all_logits(each, passes) for each in (path, plain)))


@pytest.mark.parametrize("key", ["expert_used_count", "expert_feed_forward_length"])
def test_a_size_that_all_layers_share_may_be_listed(tmp_path, key):
    plain = write_with(tmp_path, "qwen3moe", {}).rename(tmp_path / "plain.gguf")
    size = open_gguf(plain).integer(f"qwen3moe.{key}")
    listed = write_with(tmp_path, "qwen3moe", {key: [size] * _SMALL["layers"]})
    assert np.array_equal(logits_of_text(listed), logits_of_text(plain))


def test_a_draft_model_is_refused_before_anything_loads(tmp_path):
    target = write_tiny(tmp_path / "target.gguf", **_SMALL)
    draft = write_with(tmp_path, "llama", {"attention.causal": False})
    with pytest.raises(NtxError, match=r"llama\.attention\.causal' to false"):
        Runtime(Settings(model=str(target), draft=str(draft), backend="cpu"), Reporter())


def test_a_refused_file_still_tokenizes(tmp_path):
    path = write_with(tmp_path, "llama", {"prism.hadamard.version": 1})
    assert "prism.hadamard.version" in ntx("generate", "-m", path, "-p", "x", succeeds=False).stderr
    assert "'x'" in ntx("tokenize", "-m", path, "-p", "x", backend=None).stdout

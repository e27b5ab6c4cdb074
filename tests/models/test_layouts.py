"""A model's logits do not depend on how llama.cpp's converter lays out its file.

test_converted.py compares the recipes of `layouts.py` with the oracles.
"""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.speculative.config import SpeculativeConfig
from tests.support.architectures import write
from tests.support.backends import GPU, half_resident, load, one_slot, random_tokens, run
from tests.support.converted import RECIPES, converted_file
from tests.support.converted.converter import convert
from tests.support.editable_model import EditableModel
from tests.support.strict import assert_rows_close
from tests.support.tiny import write_tiny
from tests.weights.cores.test_same_bits import assert_every_share_agrees
from tests.weights.test_floor import converse

PASSES = [random_tokens(20), [1], [2, 3]]
QKV = ("attn_q", "attn_k", "attn_v")


def logits(path, backend="numpy", passes=PASSES, **options):
    with load(path, backend, **options) as runner:
        return run(runner, *passes)


def merge(model, parts, merged, suffix=".weight"):
    model.merge_tensors([part + suffix for part in parts], merged + suffix)


def apart_and_merged(folder, types):
    """Returns a dense Qwen3.5 in both layouts. In Q8_0, `ssm_alpha` starts at an odd place."""
    apart = write(folder, "qwen35", types)
    model = EditableModel(apart)
    merge(model, ("attn_qkv", "attn_gate"), "attn_qkv_gate")
    merge(model, ("ssm_beta", "ssm_alpha"), "ssm_beta_alpha")
    merge(model, QKV, "attn_qkv")
    return apart, model.write(folder / "merged.gguf")


@pytest.mark.parametrize("backend", ["cpu", pytest.param("emulated", marks=pytest.mark.slow), GPU])
def test_merged_tensors_give_the_same_bits_in_every_tier(tmp_path, backend):
    apart, merged = apart_and_merged(tmp_path, Type.Q8_0)
    assert Decoder(open_gguf(merged)).units[0].tensors()["ssm_alpha.weight"].address % 16
    passes = [[1, 2, 3], [4]]
    expected = logits(apart, backend, passes)
    for tier in ({}, {"weight_budget": half_resident}, {"weight_budget": one_slot, "ram": 0}):
        assert np.array_equal(logits(merged, backend, passes, **tier), expected), tier


@pytest.mark.parametrize("backend", [pytest.param("emulated", marks=pytest.mark.slow), GPU])
def test_the_cores_share_merged_tensors(tmp_path, monkeypatch, backend):
    _, merged = apart_and_merged(tmp_path, Type.Q8_0)
    assert_every_share_agrees(monkeypatch, merged, backend, [[1]], half_resident)


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_a_self_draft_copies_merged_tensors(tmp_path, backend):
    n_ff = 4096 if backend == "gpu" else 512  # A GPU's memory comes in pieces of 2 MiB.
    apart = write_tiny(tmp_path / "apart.gguf", layers=8, n_ff=n_ff, types=Type.F16)
    model = EditableModel(apart)
    merge(model, QKV, "attn_qkv")
    merged = model.write(tmp_path / "merged.gguf")

    options = {"weight_budget": half_resident, "speculative": SpeculativeConfig("self", 4)}
    with load(merged, backend, **options) as runner:
        assert runner.plan.placement.self_draft_bytes
        drafted, _ = converse(runner, PASSES, self_draft=True)
        exact, _ = converse(runner, PASSES)
    assert not np.array_equal(drafted, exact)
    assert np.corrcoef(drafted.ravel(), exact.ravel())[0, 1] > 0.9


@pytest.mark.parametrize("merges_biases", [False, True])
def test_a_merged_layer_has_biases_and_a_scale(tmp_path, merges_biases):
    model = EditableModel(write_tiny(tmp_path / "m.gguf", arch="qwen2"))
    layers = model.layers_with("attn_q.bias")
    scales = [f"{layer}{part}.scale" for layer in layers for part in QKV]
    for name in scales:
        model.add_floats(name, [0.6])
    expected = logits(model.write(tmp_path / "apart.gguf"))

    merge(model, QKV, "attn_qkv")
    if merges_biases:
        merge(model, QKV, "attn_qkv", ".bias")
    for name in scales:
        del model.tensors[name]
    for layer in layers:
        for name in ("attn_qkv.scale", "attn_qkv.input_scale", "attn_k.k_scale", "attn_v.v_scale"):
            model.add_floats(layer + name, [0.6])
    assert np.array_equal(logits(model.write(tmp_path / "merged.gguf")), expected)


def test_granite_scales_its_rows_of_a_merged_tensor(tmp_path):
    apart = write_tiny(tmp_path / "apart.gguf", arch="granite")
    model = EditableModel(apart)
    merge(model, QKV, "attn_qkv")
    assert np.array_equal(logits(model.write(tmp_path / "merged.gguf")), logits(apart))


def test_fused_experts_have_biases_and_a_scale(tmp_path):
    model = EditableModel(write(tmp_path, "gpt-oss"))
    layers = model.layers_with("ffn_gate_exps.weight")
    scales = np.linspace(0.5, 1.5, model.metadata["gpt-oss.expert_count"])
    for layer in layers:
        model.add_floats(f"{layer}ffn_gate_exps.scale", scales)
        model.add_floats(f"{layer}ffn_up_exps.scale", scales)
    expected = logits(model.write(tmp_path / "apart.gguf"))

    for layer in layers:
        halves = [model.tensors.pop(f"{layer}ffn_{part}_exps.weight") for part in ("gate", "up")]
        matrices = [np.frombuffer(half.data, np.float32).reshape(half.shape) for half in halves]
        model.add_floats(f"{layer}ffn_gate_up_exps.weight", np.concatenate(matrices, axis=1))
        del model.tensors[f"{layer}ffn_up_exps.scale"]
    model.rename_tensors("ffn_gate_exps.scale", "ffn_gate_up_exps.scale")
    assert np.array_equal(logits(model.write(tmp_path / "fused.gguf")), expected)


def test_a_layer_that_is_stored_both_ways_is_refused(tmp_path):
    path = write_tiny(tmp_path / "m.gguf", extra={"blk.0.attn_qkv.weight": np.ones((512, 256))})
    with pytest.raises(NtxError, match=r"does not know: blk\.0\.attn_[qkv]\.weight"):
        Decoder(open_gguf(path))


@pytest.mark.slow
def test_an_fp8_checkpoint_keeps_its_bytes():
    tensors = open_gguf(converted_file("fp8-qwen35moe")).tensors
    assert tensors["blk.1.attn_k.weight"].type.name == "F8_E4M3"
    assert tensors["blk.1.ffn_up_exps.weight"].type.name == "F8_E4M3"
    assert {"blk.1.ffn_up_exps.scale", "blk.1.attn_k.k_scale"} <= tensors.keys()


@pytest.mark.slow
def test_fp8_as_q8_in_shards_whose_first_has_no_tensor(tmp_path):
    recipe = RECIPES["fp8-qwen35moe"]
    checkpoint = tmp_path / "checkpoint"
    recipe.save(checkpoint)
    splits = ("--split-max-tensors", "7", "--no-tensor-first-split")
    convert(checkpoint, tmp_path / "m.gguf", *recipe.flags, "--fp8-as-q8", *splits)

    first_shard = min(tmp_path.glob("m-*.gguf"))
    assert open_gguf(first_shard).tensors["blk.1.attn_qkv.weight"].type == Type.Q8_0
    passes = [[1]]  # Later, Q8_0's rounding could flip a router's choice.
    expected = logits(converted_file("fp8-qwen35moe"), passes=passes)
    assert_rows_close(logits(first_shard, passes=passes), expected, 0.05)


def test_the_mtp_layer_alone_is_refused_by_name(tmp_path):
    model = EditableModel(write(tmp_path, "qwen35"))
    trunk = tuple(f"blk.{layer}." for layer in range(4))
    model.tensors = {key: each for key, each in model.tensors.items() if not key.startswith(trunk)}
    with pytest.raises(NtxError, match=r"only a model's multi-token-prediction layer.*--mtp"):
        Decoder(open_gguf(model.write(tmp_path / "mtp.gguf")))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "clip"}, r"is a vision or audio encoder \(mmproj\)"),
        ({"general.architecture": "eagle3"}, "is a draft head of the architecture 'eagle3'"),
        ({"general.architecture": None, "general.type": "imatrix"}, "is an importance matrix"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"general.architecture": "qwen25vl"}, "'qwen25vl'. Supported: .* Use a model of one"),
    ],
)
def test_a_file_that_is_no_model_of_ours_is_refused_by_name(tmp_path, metadata, message):
    with pytest.raises(NtxError, match=message):
        Decoder(open_gguf(write_tiny(tmp_path / "m.gguf", layers=1, metadata=metadata)))

"""A model gives the same tokens and logits when it is stored as Ollama's converters store it."""

from contextlib import ExitStack

import numpy as np
import pytest
from jinja2 import Template

from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.modelfile.shards import read_shards
from ntx_gds.models.decoder import Decoder
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.architectures import write
from tests.support.backends import load, random_tokens, run
from tests.support.converted import RECIPES, converted_file
from tests.support.editable_model import EditableModel
from tests.support.tiny import VOCAB, write_tiny

ENCODER = {"v.blk.0.attn_q.weight": np.ones((8, 8)), "mm.0.weight": np.ones((2, 8))}


def stored_by_ollama(path):
    """Returns the model with what all of Ollama's converters have in common."""
    model = EditableModel(path)
    model.metadata["tokenizer.ggml.scores"] = [float(index) for index in range(VOCAB)]
    model.metadata["tokenizer.ggml.pre"] = "default"
    for name, values in ENCODER.items():
        model.add_floats(name, values)
    return model


def assert_same_model(model, path, folder, pre_tokenizer):
    ollamas = model.write(folder / "sha256-0123")
    all_logits = []
    for each in (path, ollamas):
        with load(each, "numpy") as runner:
            all_logits.append(run(runner, random_tokens(150), [1]))
    assert np.array_equal(*all_logits)

    file = open_gguf(ollamas)
    assert file.string("tokenizer.ggml.pre") == pre_tokenizer
    assert load_tokenizer(file).vocab_size == VOCAB
    return file


def as_ollamas_delta_net(model):
    arch = model.metadata["general.architecture"]
    kv_heads = model.metadata[f"{arch}.attention.head_count_kv"]
    delta_nets = model.layers_with("ssm_a")
    model.metadata[f"{arch}.attention.head_count_kv"] = [
        0 if f"blk.{layer}." in delta_nets else kv_heads
        for layer in range(model.metadata[f"{arch}.block_count"])
    ]
    model.rename_tensors("ssm_dt.bias", "ssm_dt")
    model.add_floats("mtp.layers.0.attn_norm.weight", np.zeros(96))


@pytest.mark.parametrize("arch", ["qwen35", "qwen35moe"])
def test_qwen35(tmp_path, arch):
    path = write(tmp_path, arch, changes={"with_mtp": False})
    model = stored_by_ollama(path)
    as_ollamas_delta_net(model)
    model.metadata[f"{arch}.rope.dimension_sections"].pop()
    model.metadata[f"{arch}.ssm.v_head_reordered"] = True
    model.metadata.setdefault(f"{arch}.feed_forward_length", 0)
    assert_same_model(model, path, tmp_path, "qwen35")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["qwen3next", "qwen35moe"])
def test_qwen3next(tmp_path, arch):
    path = converted_file("qwen3next-no-mtp")
    model = stored_by_ollama(path)
    del model.metadata["qwen3next.attention.recurrent_layers"]
    as_ollamas_delta_net(model)
    model.rename_architecture(arch)
    assert_same_model(model, path, tmp_path, "qwen2")


def test_gpt_oss(tmp_path):
    path = write(tmp_path, "gpt-oss")
    model = stored_by_ollama(path)
    del model.metadata["gpt-oss.expert_feed_forward_length"]
    del model.metadata["gpt-oss.rope.scaling.type"]
    model.rename_architecture("gptoss")
    for suffix in (".weight", ".bias"):
        model.rename_tensors(f"attn_output{suffix}", f"attn_out{suffix}")
        model.merge_tensors([f"attn_{part}{suffix}" for part in "qkv"], f"attn_qkv{suffix}")
    model.rename_tensors("attn_sinks.weight", "attn_sinks")
    model.rename_tensors("post_attention_norm.weight", "ffn_norm.weight")
    assert_same_model(model, path, tmp_path, "gpt-4o")

    model.rename_tensors("ffn_gate_exps.bias", "ffn_gate_up_exps.bias")
    with pytest.raises(NtxError, match=r"interleaved.*ollama pull"):
        open_gguf(model.write(tmp_path / "early.gguf"))


def test_glm_4_7_flash(tmp_path):
    path = write(tmp_path, "deepseek2", changes={"groups": (1, 1)})
    model = stored_by_ollama(path)
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        cache_size = model.metadata[key]
        model.metadata[key] = model.metadata[f"{key}_mla"]
        model.metadata[f"{key}_mla"] = cache_size
    model.metadata["deepseek2.attention.head_count_kv"] = 4
    model.rename_architecture("glm4moelite")
    assert_same_model(model, path, tmp_path, "glm4")


def test_qwen3moe(tmp_path):
    path = write_tiny(tmp_path / "m.gguf", arch="qwen3moe", layers=1, experts=4, n_ff=64)
    model = stored_by_ollama(path)
    del model.metadata["qwen3moe.expert_feed_forward_length"]
    model.metadata["qwen3moe.norm_top_k_prob"] = True
    assert_same_model(model, path, tmp_path, "qwen2")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["qwen3vl", "qwen3vlmoe"])
def test_qwen3vl(tmp_path, arch):
    path = converted_file(arch)
    model = stored_by_ollama(path)
    model.metadata.pop(f"{arch}.expert_feed_forward_length", None)
    del model.metadata[f"{arch}.n_deepstack_layers"]
    model.rename_key(f"{arch}.rope.dimension_sections", f"{arch}.rope.mrope_section")
    assert_same_model(model, path, tmp_path, "qwen2")


@pytest.mark.slow
def test_ministral(tmp_path):
    path = converted_file("mistral3")
    model = stored_by_ollama(path)
    scaling = "mistral3.rope.scaling"
    model.rename_key(f"{scaling}.yarn_beta_fast", f"{scaling}.beta_fast")
    model.rename_key(f"{scaling}.yarn_beta_slow", f"{scaling}.beta_slow")
    model.rename_key(f"{scaling}.yarn_log_multiplier", f"{scaling}.mscale_all_dim")
    model.rename_key("mistral3.attention.temperature_scale", "mistral3.rope.scaling_beta")
    assert_same_model(model, path, tmp_path, "tekken")


def test_mistral_small_whose_scaling_is_blank(tmp_path):
    path = write_tiny(tmp_path / "m.gguf", layers=1)
    model = stored_by_ollama(path)
    model.rename_architecture("mistral3")
    for key in ("factor", "beta_fast", "beta_slow"):
        model.metadata[f"mistral3.rope.scaling.{key}"] = 0.0
    model.metadata["mistral3.rope.scaling.type"] = ""
    assert_same_model(model, path, tmp_path, "tekken")


@pytest.mark.slow
def test_gemma3(tmp_path):
    model = EditableModel(converted_file("gemma3"))
    model.metadata["gemma3.context_length"] = 131_072
    model.metadata["tokenizer.ggml.model"] = "llama"
    model.metadata["tokenizer.ggml.add_space_prefix"] = False
    path = model.write(tmp_path / "m.gguf")

    model = stored_by_ollama(path)
    model.metadata["tokenizer.ggml.tokens"].append("<image_soft_token>")
    model.rename_key("gemma3.rope.freq_base", "gemma3.rope.global.freq_base")
    model.rename_key("gemma3.rope.freq_base_swa", "gemma3.rope.local.freq_base")
    for key in ("attention.layer_norm_rms_epsilon", "rope.scaling.type", "rope.scaling.factor"):
        del model.metadata[f"gemma3.{key}"]
    del model.metadata["tokenizer.ggml.add_space_prefix"]
    del model.metadata["tokenizer.chat_template"]
    file = assert_same_model(model, path, tmp_path, "default")

    tokenizer = load_tokenizer(file)
    assert tokenizer.encode("hi") == load_tokenizer(open_gguf(path)).encode("hi")
    turns = [("system", "Be brief."), ("user", "Hi "), ("assistant", "Yes?"), ("user", "Bye")]
    prompt = Template(file.string("tokenizer.chat_template")).render(
        messages=[{"role": role, "content": content} for role, content in turns],
        bos_token="<bos>",
        add_generation_prompt=True,
    )
    assert prompt == (
        "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n"
        "<start_of_turn>model\nYes?<end_of_turn>\n"
        "<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    )


@pytest.mark.slow
def test_gemma4(tmp_path):
    path = converted_file("gemma4-moe")
    model = stored_by_ollama(path)
    model.metadata["tokenizer.ggml.model"] = "llama"
    model.metadata["tokenizer.ggml.pre"] = "gemma4"
    model.rename_tensors("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    model.add_floats("a.blk.0.attn_q.weight", np.ones((8, 8)))
    file = assert_same_model(model, path, tmp_path, "gemma4")
    assert file.string("tokenizer.ggml.model") == "gemma4"


@pytest.mark.parametrize("key", ["norm_top_k_prob", "ssm.v_head_reordered"])
def test_ollamas_keys_for_other_arithmetic_are_refused(tmp_path, key):
    path = write(tmp_path, "qwen35moe", metadata={f"qwen35moe.{key}": False})
    with pytest.raises(NtxError, match=f"{key}' to false"):
        Decoder(open_gguf(path))


def test_every_listed_stop_token_stops(tmp_path):
    path = write_tiny(tmp_path / "m.gguf", metadata={"tokenizer.ggml.eos_token_ids": [7, 9]})
    assert {7, 9} <= load_tokenizer(open_gguf(path)).stop_ids


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_llama_cpps_files_are_left_as_they_are(name):
    with ExitStack() as cleanup:
        (stored,) = read_shards(converted_file(name), cleanup)
    file = open_gguf(converted_file(name))
    np.testing.assert_equal(file.metadata, stored.metadata)
    assert list(file.tensors.values()) == stored.tensors


@pytest.mark.parametrize("extra", [ENCODER, {}])
def test_an_encoder_is_passed_over_with_one_note(tmp_path, extra):
    notes = []
    reporter = Reporter()
    reporter.note = notes.append
    Runtime(Settings(model=str(write_tiny(tmp_path / "m.gguf", extra=extra))), reporter)
    assert ["vision or audio encoder" in note for note in notes] == [True] * bool(extra)


@pytest.mark.parametrize("name", ["vision.weight", "blk.0.v.weight", "mtp.fc.weight"])
def test_any_other_tensor_is_refused(tmp_path, name):
    path = write_tiny(tmp_path / "m.gguf", layers=1, extra=ENCODER | {name: np.ones(8)})
    with pytest.raises(NtxError, match=f"does not know: {name}\\. "):
        Decoder(open_gguf(path))

"""Tests conversion from safetensors, with transformers and llama.cpp as the oracles."""

import json
import shutil

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import generate_merges

from ntx_gds.errors import NtxError
from ntx_gds.hub.convert import convert as conversion
from ntx_gds.hub.convert.convert import FORMAT_KEY, FORMAT_VERSION, convert, converted_bytes
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.report import Reporter
from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.backends import random_tokens
from tests.support.hf_models import (
    GRANITE_SETTINGS,
    MOE_SETTINGS,
    QWEN_PATTERN,
    TEXT,
    VOCAB_SIZE,
    edit_json,
    save_byte_level,
    save_model,
    save_sentencepiece,
    split_by,
)
from tests.support.oracles import llama_cpp_logits, llama_tokenize
from tests.support.recorder import Recorder
from tests.support.strict import assert_equals_transformers
from tests.support.tiny import CHATML

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
MODELS = {
    "llama": {"dtype": torch.bfloat16, "max_shard_size": "100KB"},
    "llama3": {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10_000.0}},
    "mistral": {
        "model_type": "mistral",
        "head_dim": 32,
        "sliding_window": None,
        "dtype": torch.float16,
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5, "pad_token_id": None},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    **{
        name: {"model_type": name, **settings}
        for name, settings in (MOE_SETTINGS | GRANITE_SETTINGS).items()
    },
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_model(folder)
    return folder


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


def converted(source, quant="F32", reporter=None):
    convert(source, source.parent / "out.gguf", quant, reporter or Reporter())
    return open_gguf(source.parent / "out.gguf")


def refusal(source, quant="F16"):
    """Returns the message with which conversion fails, which must leave no file behind."""
    with pytest.raises(NtxError) as caught:
        converted(source, quant)
    assert list(source.parent.iterdir()) == [source]
    return str(caught.value)


def edit_weights(source, changes):
    """Replaces or adds tensors. A value of None removes one."""
    path = source / "model.safetensors"
    weights = load_file(path) | changes
    save_file({name: value for name, value in weights.items() if value is not None}, path)


def assert_tokens(file, text, expected):
    assert load_tokenizer(file).encode(text, add_bos=False) == expected
    assert llama_tokenize(file.path, text, "--no-bos") == expected


@pytest.mark.parametrize(
    ("name", "quant"), [*((name, "F32") for name in MODELS), ("llama", "F16"), ("qwen2", "Q8_0")]
)
def test_llama_cpp_gets_the_logits_of_transformers_at_a_late_position(
    name, quant, tmp_path, monkeypatch
):
    monkeypatch.setattr(conversion, "CHUNK_VALUES", 3000)
    model = save_model(tmp_path / "source", **MODELS[name])
    tokens, logits = llama_cpp_logits(converted(tmp_path / "source", quant).path, TEXT * 4)
    assert len(tokens) > 256
    expected = model(torch.tensor([tokens])).logits[0, -1].numpy()
    np.testing.assert_allclose(logits, expected, atol=0.2 if quant == "Q8_0" else 0.03)


def test_rope_settings_of_transformers_4_convert_alike(source):
    edit_json(source / "config.json", rope_parameters=LLAMA3_ROPE)
    new = converted(source).path.read_bytes()
    old_style = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_json(source / "config.json", rope_parameters=None, rope_scaling=old_style, rope_theta=5000)
    assert converted(source).path.read_bytes() == new


def test_q8_0_is_announced_and_leaves_vectors_and_odd_rows_unquantised(tmp_path):
    save_model(tmp_path / "source", intermediate_size=80)
    recorder = Recorder()
    file = converted(tmp_path / "source", "q8_0", recorder)
    types = [file.tensors[f"blk.0.ffn_{part}.weight"].type for part in ("up", "down", "norm")]
    assert types == [Type.Q8_0, Type.F16, Type.F32]
    assert "Quantising source to Q8_0" in recorder.text
    assert ":F16" in recorder.text
    assert file.metadata[FORMAT_KEY] == FORMAT_VERSION
    total = converted_bytes(tmp_path / "source", "Q8_0")
    assert recorder.bars == [[total, total]]
    assert total == sum(tensor.nbytes for tensor in file.tensors.values())


def test_experts_are_quantised_and_routers_are_not(tmp_path):
    source = tmp_path / "source"
    save_model(source, **MODELS["granitemoe"])
    tensors = converted(source, "Q8_0").tensors
    assert tensors["blk.0.ffn_gate_exps.weight"].type == Type.Q8_0
    assert tensors["blk.0.ffn_gate_inp.weight"].type == Type.F32
    assert converted_bytes(source, "Q8_0") == sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "granitemoeshared"}, "granitemoeshared"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ({"num_experts_per_tok": 13}, "num_experts_per_tok"),
        ({"num_experts": 10**9}, "num_experts"),
        ({"moe_intermediate_size": 64}, "experts.0.gate_proj"),
    ],
)
def test_moe_settings_that_would_convert_wrongly_are_named(changes, named, tmp_path):
    source = tmp_path / "source"
    save_model(source, **MODELS["qwen3_moe"])
    edit_json(source / "config.json", **changes)
    assert named in refusal(source)


@pytest.mark.parametrize("model_type", ["mistral", "mixtral"])
def test_a_mistral_keeps_its_sliding_window(model_type, tmp_path):
    settings = MOE_SETTINGS.get(model_type, {})
    model = save_model(tmp_path / "source", model_type, sliding_window=24, **settings)
    file = converted(tmp_path / "source")
    assert file.metadata["llama.context_length"] == model.config.max_position_embeddings
    tokens = [token % VOCAB_SIZE for token in random_tokens(90)]
    assert_equals_transformers(file.path, model, [tokens[:88], tokens[88:89], tokens[89:]], 2e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "smollm3", "no_rope_layers": [1, 0]},
        {"model_type": "smollm3", "no_rope_layer_interval": 2},
        {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]},
        {"model_type": "mistral", "layer_types": [["sliding_attention"], "chunked"]},
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": "most"},
    ],
)
def test_a_pattern_of_layers_that_a_gguf_cannot_hold_is_refused(source, settings):
    edit_json(source / "config.json", **settings)
    assert list(settings)[-1] in refusal(source)


@pytest.mark.parametrize("template", ["$A", "<|im_start|> $A"])
def test_bos_is_added_only_where_the_tokenizer_adds_it(source, template):
    theirs = save_byte_level(source, split_by(QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")))
    bos = ("<|im_start|>", theirs.token_to_id("<|im_start|>"))
    theirs.post_processor = processors.TemplateProcessing(single=template, special_tokens=[bos])
    theirs.save(str(source / "tokenizer.json"))
    (source / "tokenizer_config.json").write_text(json.dumps({"bos_token": bos[0]}))
    assert load_tokenizer(converted(source)).encode(TEXT) == theirs.encode(TEXT).ids


@pytest.mark.parametrize(
    ("model_type", "settings", "windows"),
    [
        ("qwen2", {"max_window_layers": 1}, [0, 24, 24, 24]),
        ("qwen2", {}, [0, 0, 0, 0]),
        ("qwen3", {"layer_types": ["sliding_attention", "full_attention"] * 2}, [24, 0, 24, 0]),
        ("qwen3_moe", MOE_SETTINGS["qwen3_moe"], [24, 24]),
        ("smollm3", {"pad_token_id": None}, [0, 0, 0, 24]),
    ],
)
def test_an_optional_window_slides_in_the_same_layers(model_type, settings, windows, tmp_path):
    source = tmp_path / "source"
    window = {"use_sliding_window": True, "sliding_window": 24}
    model = save_model(source, model_type, num_hidden_layers=len(windows), **settings | window)
    if "layer_types" not in settings:  # Older configurations leave them to be derived.
        edit_json(source / "config.json", layer_types=None)
    file = converted(source)

    decoder = Decoder(file)
    assert decoder.trained_context == model.config.max_position_embeddings
    assert [cache.window for cache in decoder.caches] == windows
    tokens = [token % VOCAB_SIZE for token in random_tokens(90)]
    assert_equals_transformers(file.path, model, [tokens[:88], tokens[88:89], tokens[89:]], 2e-3)


@pytest.mark.parametrize(
    ("pre", "pre_tokenizer"),
    [
        ("gpt-2", pre_tokenizers.ByteLevel(add_prefix_space=False)),
        (
            "smollm",
            pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]),
        ),
        ("qwen2", split_by(QWEN_PATTERN)),
        ("llama-bpe", split_by(QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_byte_level_vocabularies(pre, pre_tokenizer, source):
    theirs = save_byte_level(source, pre_tokenizer)
    text = f"<|im_start|>{TEXT}<think> 😀 9876"
    file = converted(source)
    assert file.metadata["tokenizer.ggml.pre"] == pre
    assert_tokens(file, text, theirs.encode(text).ids)


def test_special_tokens_padding_and_the_template(source):
    id_of = Tokenizer.from_file(str(source / "tokenizer.json")).token_to_id
    edit_json(
        source / "generation_config.json", eos_token_id=[id_of("<|im_end|>"), id_of("<|im_start|>")]
    )
    metadata = converted(source).metadata
    types = metadata["tokenizer.ggml.token_type"]
    assert len(types) == VOCAB_SIZE
    assert list(types[id_of("<|im_end|>") :][:3]) == [
        TokenType.CONTROL,
        TokenType.USER_DEFINED,
        TokenType.UNUSED,
    ]
    roles = {"bos": "<|endoftext|>", "eos": "<|im_end|>", "eot": "<|im_start|>"}
    for role, token in roles.items():
        assert metadata[f"tokenizer.ggml.{role}_token_id"] == id_of(token)
    assert metadata["tokenizer.chat_template"] == CHATML


@pytest.mark.parametrize("adds_space", [True, False])
@pytest.mark.parametrize("as_json", [False, True])
def test_sentencepiece_vocabularies(as_json, adds_space, source):
    theirs = save_sentencepiece(source, add_dummy_prefix=adds_space)
    if as_json:
        vocab = {theirs.id_to_piece(index): index for index in range(len(theirs))}
        merges = generate_merges(
            vocab, [(text, theirs.get_score(index)) for text, index in vocab.items()]
        )
        fast = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
        steps = [normalizers.Replace(" ", "▁")]
        if adds_space:
            steps.insert(0, normalizers.Prepend("▁"))
        fast.normalizer = normalizers.Sequence(steps)
        fast.add_special_tokens(["<unk>", "<s>", "</s>"])
        fast.save(str(source / "tokenizer.json"))
        (source / "tokenizer.model").unlink()
    file = converted(source)
    assert file.metadata["tokenizer.ggml.eos_token_id"] == theirs.eos_id()
    assert_tokens(file, f"{TEXT} 😀 brothers", theirs.encode(f"{TEXT} 😀 brothers"))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "yarn"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 1}, "model.layers.1."),
        ({"intermediate_size": 128}, "gate_proj"),
    ],
)
def test_settings_that_would_convert_wrongly_are_named(changes, named, source):
    edit_json(source / "config.json", **changes)
    assert named in refusal(source)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"score.weight": np.ones((1, 64), np.float32)}, "score.weight"),
        ({"lm_head.weight": None}, "lm_head.weight"),
        ({"model.norm.weight": np.ones(64, np.int8)}, "I8"),
        ({"model.norm.weight": np.full(64, np.nan, np.float32)}, "output_norm.weight"),
        ({"lm_head.weight": np.full((VOCAB_SIZE, 64), 1e6, np.float32)}, "too large for F16"),
    ],
)
def test_bad_tensors_are_named(changes, named, source):
    edit_weights(source, changes)
    assert named in refusal(source)


def test_stored_rope_frequencies_are_left_out(source):
    before = converted(source).path.read_bytes()
    edit_weights(source, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)})
    assert converted(source).path.read_bytes() == before


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "pointer"])
def test_a_damaged_file_is_named(name, damage, source):
    path = source / name
    if damage == "missing":
        path.unlink()
    else:
        contents = {
            "empty": b"",
            "cut": path.read_bytes()[:-9],
            "pointer": b"version 1\noid sha256:0\n",
        }
        path.write_bytes(contents[damage])
    assert name in refusal(source)


@pytest.mark.parametrize("damage", ["empty", "cut", "cut between pieces", "text", "token type"])
def test_a_damaged_sentencepiece_model_is_named(damage, source):
    save_sentencepiece(source)
    path = source / "tokenizer.model"
    intact = path.read_bytes()
    unknown_piece = b"<unk>\x15\0\0\0\0\x18\x02"  # its text, its score and its type
    end_of_piece = intact.index(unknown_piece) + len(unknown_piece)
    contents = {
        "empty": b"",
        "cut": intact[:-3],
        "cut between pieces": intact[:end_of_piece],
        "text": intact.replace(b"<0x41>", b"<0x\xff\xff>"),
        "token type": intact.replace(unknown_piece, unknown_piece[:-1] + b"\x63"),
    }
    path.write_bytes(contents[damage])
    assert "tokenizer.model is damaged: it is not a SentencePiece model" in refusal(source)


def test_an_index_cannot_name_files_elsewhere(source):
    (source / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "../model.safetensors"}})
    )
    assert "same folder" in refusal(source)


def test_tokenizers_that_a_gguf_cannot_express_are_refused(source):
    save_byte_level(source, split_by(r"\w+"))
    assert "splits text unlike" in refusal(source)
    save_sentencepiece(source, model_type="unigram")
    assert "not BPE" in refusal(source)
    (source / "tokenizer.model").write_text("<html>Not found</html>")
    assert "not a SentencePiece model" in refusal(source)


def test_ctrl_c_leaves_nothing(source, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(conversion, "quantize", interrupt)
    with pytest.raises(KeyboardInterrupt):
        converted(source)
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["smol_q8", "smol_f16", "smol_q4km"])
def test_the_default_model_talks_sense_in_llama_cpp(model, request):
    path = request.getfixturevalue(model)
    _, logits = llama_cpp_logits(path, "Rome is the capital of Italy. Paris is the capital of")
    assert load_tokenizer(open_gguf(path)).piece(int(logits.argmax())) == b" France"

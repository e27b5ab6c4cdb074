"""Describes a small Qwen3.8-Flash-Next, and makes up its MTP layer, which transformers lacks."""

import json
from dataclasses import replace

import numpy as np

from tests.support.converted.recipe import Recipe

N_EMBD = 64
NGRAM_EOS = 17  # The tests' texts have this token.

_CONFIG = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "hidden_size": N_EMBD,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "output_gate_type": "sigmoid",
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "heads_per_ngram": 1,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 2,
    "eos_token_id": NGRAM_EOS,
    "max_position_embeddings": 1024,
}


def _add_mtp_layer(folder):
    """Saves the checkpoint as the makers do. The MTP layer is the last layer's, shuffled."""
    from safetensors.numpy import load_file, save_file

    rng = np.random.default_rng(0)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in sorted(tensors.items()):
        for old, new in [
            ("model.layers.2.", "mtp.layers.0."),
            ("model.hyper_connection_mixer.", "mtp.hyper_connection_mixer."),
        ]:
            if name.startswith(old):
                shuffled = rng.permutation(tensor.ravel()).reshape(tensor.shape)
                tensors[name.replace(old, new)] = shuffled
    for name, shape, std in [
        ("fc_embedding", (N_EMBD, N_EMBD), 0.1),
        ("fc_hidden", (N_EMBD, N_EMBD), 0.1),
        ("pre_fc_norm_embedding", (N_EMBD,), 0.3),
        ("pre_fc_norm_hidden", (4 * N_EMBD,), 0.3),
    ]:
        tensors[f"mtp.{name}.weight"] = rng.normal(0, std, shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    # transformers renames the attention layers, which the converter then takes for dense ones.
    # With a type that transformers does not know, the converter reads the configuration itself.
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "unknown", "layer_types": _CONFIG["layer_types"]}
    config["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))


FLASH_NEXT = Recipe(
    "Qwen4ExpForCausalLM",
    _CONFIG,
    steady={"num_experts": 2, "indexer_budget": 1024},
    edit_checkpoint=_add_mtp_layer,
    in_build_9222=False,
    has_mtp=True,
)

# Four heads often give several pools a score of 0, and each program breaks that tie in its own way.
# With 24 heads none does, so llama.cpp can be compared while the indexer chooses.
UNTIED = replace(
    FLASH_NEXT,
    config=_CONFIG | {"num_experts": 2, "indexer_n_heads": 24},
    steady={},
    is_variant=True,
)

MODELS = {"qwen4exp": FLASH_NEXT, "qwen4exp-untied": UNTIED}

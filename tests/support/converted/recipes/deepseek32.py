"""Describes a small DeepSeek-V3.2, and a small GLM-5.2 with shared picks and an MTP layer."""

import numpy as np

from tests.support.converted.recipe import Recipe

_COMMON = {
    "hidden_size": 96,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 64,
    "v_head_dim": 32,
    "index_n_heads": 5,
    "index_head_dim": 64,
    "index_topk": 19,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1.25,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1024,
}
_ALL_KEYS = {"index_topk": 1024}


def add_mtp_layer(folder):
    """Copies the last layer that has an indexer, as transformers leaves out the MTP layer."""
    from safetensors.numpy import load_file, save_file

    path = folder / "model.safetensors"
    tensors = load_file(path)
    prefix = "model.layers.4."
    for name in list(tensors):
        if name.startswith("model.layers.2."):
            tensors[name.replace("model.layers.2.", prefix)] = tensors[name].copy()

    width = _COMMON["hidden_size"]
    rng = np.random.default_rng(0)
    projection = rng.normal(0, (2 * width) ** -0.5, (width, 2 * width))
    tensors[f"{prefix}eh_proj.weight"] = projection.astype(np.float32)
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{prefix}{norm}.weight"] = rng.normal(1, 0.3, width).astype(np.float32)
    save_file(tensors, path)


MODELS = {
    "glm-dsa": Recipe(
        "GlmMoeDsaForCausalLM",
        _COMMON
        | {
            "num_hidden_layers": 4,
            "num_nextn_predict_layers": 1,
            "indexer_types": ["full", "shared", "full", "shared"],
            "n_routed_experts": 4,
        },
        # Build 9222 needs an indexer in every layer, though it runs none.
        steady=_ALL_KEYS | {"n_routed_experts": 2, "indexer_types": ["full"] * 4},
        edit_checkpoint=add_mtp_layer,
        has_mtp=True,
    ),
    "deepseek32": Recipe(
        "DeepseekV32ForCausalLM",
        _COMMON
        | {
            "num_hidden_layers": 3,
            "n_routed_experts": 8,
            "n_group": 4,
            "topk_group": 2,
            "scoring_func": "sigmoid",
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10000.0,
                "factor": 8.0,
                "original_max_position_embeddings": 128,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
        },
        steady=_ALL_KEYS | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1},
        in_build_9222=False,
    ),
}

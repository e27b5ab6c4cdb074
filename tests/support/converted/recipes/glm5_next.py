"""Describes a small GLM-5.3-Flash, with the MTP layer that transformers does not build."""

import json
from dataclasses import replace

from tests.support.converted.recipe import Recipe

_LAYERS = 4
_WIDTH = 64
_KDA = "linear_attention"
_SPARSE = "indexed_attention"
_KDA_CONFIG = {
    "num_heads": 2,
    "head_dim": 32,
    "short_conv_kernel_size": 4,
    "gate_lower_bound": -5.0,
}

_CONFIG = {
    "num_hidden_layers": _LAYERS,
    "layer_types": [_KDA, _SPARSE, _KDA, _SPARSE],
    "indexer_types": ["full"] * _LAYERS,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "hidden_size": _WIDTH,
    "intermediate_size": 160,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "v_head_dim": 32,
    "index_n_heads": 6,
    "index_head_dim": 32,
    "index_kpool": 4,
    "index_topk": 20,
    "moe_intermediate_size": 32,
    "n_routed_experts": 5,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "hc_sinkhorn_iters": 3,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "vision_config": {
        "depth": 0,
        "hidden_size": 16,
        "num_heads": 1,
        "out_hidden_size": 16,
        "projection_intermediate_size": 16,
    },
    # The makers' configuration has these too, and the converter reads them.
    "linear_attn_config": _KDA_CONFIG,
    "first_k_dense_replace": 1,
    "mla_use_nope": True,
}


def _adjust(model):
    """Drops the vision encoder. KDA's channels range from a long memory to almost none."""
    import torch

    del model.model.visual
    for name, tensor in model.state_dict().items():
        if name.endswith(".dt_bias"):
            tensor.copy_(torch.linspace(-7, 3, 32).repeat(len(tensor) // 32))
        elif name.endswith(".A_log"):
            tensor.copy_(torch.linspace(-0.4, 0.4, len(tensor)))
        elif name.endswith("_hc.scale"):
            tensor.copy_(torch.tensor([0.6, 1.0, 1.4]))


def _add_mtp_layer(folder):
    """Adds a copy of the second layer, without its hyper-connections, under the makers' names."""
    import torch
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    tensors = load_file(path)
    source = "model.language_model.layers.1."
    target = f"model.language_model.layers.{_LAYERS}."
    for name, tensor in list(tensors.items()):
        if name.startswith(source) and ".hc_" not in name:
            tensors[name.replace(source, target)] = tensor.clone()
    generator = torch.Generator().manual_seed(0)
    eh_proj = torch.randn(_WIDTH, 2 * _WIDTH, generator=generator) / _WIDTH**0.5
    tensors[f"{target}eh_proj.weight"] = eh_proj
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{target}{norm}.weight"] = 1 + 0.3 * torch.randn(_WIDTH, generator=generator)
    save_file(tensors, path)

    config_path = folder / "config.json"
    config = json.loads(config_path.read_text())
    config["text_config"]["num_nextn_predict_layers"] = 1
    config_path.write_text(json.dumps(config))


_GLM5_NEXT = Recipe(
    "Glm5NextForConditionalGeneration",
    _CONFIG,
    steady={"n_routed_experts": 3, "index_topk": 1024},
    adjust=_adjust,
    in_build_9222=False,
)

MODELS = {
    "glm5-next": replace(_GLM5_NEXT, edit_checkpoint=_add_mtp_layer, has_mtp=True),
    # Its third layer reuses the second one's picks, and its decays have no bound.
    "glm5-next-shared": replace(
        _GLM5_NEXT,
        config=_CONFIG
        | {
            "layer_types": [_KDA, _SPARSE, _SPARSE, _KDA],
            "indexer_types": ["full", "full", "shared", "full"],
            "linear_attn_config": _KDA_CONFIG | {"gate_lower_bound": None, "safe_gate": False},
        },
        is_variant=True,
    ),
}

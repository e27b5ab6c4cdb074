"""Describes a small DeepSeek-V4, with a layer of each kind of attention.

The converter reads only the makers' own layout, whose routed experts are MXFP4. So the experts are
rounded to that type first, and the checkpoint is rewritten.
"""

import json

import numpy as np

from tests.support.converted.recipe import Recipe

_CONFIG = {
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 0,
    "hidden_size": 96,
    "num_attention_heads": 4,
    "head_dim": 128,
    "qk_rope_head_dim": 32,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 20,
    "index_n_heads": 8,
    "index_head_dim": 64,
    "index_topk": 5,
    "moe_intermediate_size": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "hc_eps": 0.01,
    "hc_sinkhorn_iters": 3,
    "rope_theta": 100.0,
    "compress_rope_theta": 3000.0,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    "max_position_embeddings": 1024,
}

_FP4_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_FP4_BLOCK = 32
_FP4_EXPONENT = -4  # Every block has this scale.
_E8M0_BIAS = 127


def _fp4_codes(tensor):
    scaled = tensor.numpy() / 2.0**_FP4_EXPONENT
    return np.abs(scaled[..., None] - _FP4_LEVELS).argmin(-1).astype(np.uint8)


def _adjust(model):
    import torch

    rng = np.random.default_rng(0)
    for name, tensor in model.state_dict().items():
        if ".experts." in name:
            tensor.copy_(torch.from_numpy(_FP4_LEVELS[_fp4_codes(tensor)] * 2.0**_FP4_EXPONENT))
        elif name.endswith("tid2eid"):
            order = rng.random((len(tensor), model.config.n_routed_experts)).argsort()
            tensor.copy_(torch.from_numpy(order[:, : tensor.shape[1]]))
        elif name.endswith("hc_head.hc_scale"):
            tensor.fill_(2.5)
        elif name.endswith(("position_bias", "sinks")):
            tensor.copy_(torch.from_numpy(rng.standard_normal(tensor.shape)))


def _use_makers_layout(folder):
    import torch
    from safetensors.torch import load_file, save_file

    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("model.")
        if ".experts." in name:
            codes = _fp4_codes(tensor)
            scales = np.full_like(codes[:, ::_FP4_BLOCK], _E8M0_BIAS + _FP4_EXPONENT)
            tensors[name.replace(".weight", ".scale")] = torch.from_numpy(scales)
            tensor = torch.from_numpy(codes[:, 0::2] | codes[:, 1::2] << 4)
        tensors[_MAKERS_NAMES.get(name, name).replace(".attn.norm.", ".attn.kv_norm.")] = tensor
    save_file(tensors, folder / "model.safetensors")

    path = folder / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    for key in ("compress_ratios", "num_hash_layers", "qk_rope_head_dim", "rope_scaling"):
        config[key] = _CONFIG[key]
    path.write_text(json.dumps(config))


_MAKERS_NAMES = {
    "embed_tokens.weight": "embed.weight",
    "lm_head.weight": "head.weight",
    **{f"hc_head.hc_{part}": f"hc_head_{part}" for part in ("fn", "base", "scale")},
}

MODELS = {
    "converted-deepseek4": Recipe(
        "DeepseekV4ForCausalLM",
        _CONFIG,
        steady={"n_routed_experts": 3, "index_topk": 256},
        adjust=_adjust,
        edit_checkpoint=_use_makers_layout,
        in_build_9222=False,
    ),
}

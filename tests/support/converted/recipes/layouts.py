"""Describes small models in the layouts that the converter's options and FP8 checkpoints give."""

import json
from dataclasses import replace

from tests.support.converted.recipe import Recipe
from tests.support.converted.recipes.qwen3next import add_mtp_layer, slow_the_decays

_F8_E4M3_MAX = 448

_QWEN35_CONFIG = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "full_attention_interval": 2,
    "hidden_size": 64,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 1024,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
_QWEN35_MOE_CONFIG = _QWEN35_CONFIG | {
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
    "num_experts": 5,
    "num_experts_per_tok": 3,
}


def _to_fp8(matrix):
    """Returns a matrix's FP8 values and its one scale."""
    import torch

    scale = matrix.abs().max() / _F8_E4M3_MAX
    return (matrix / scale).to(torch.float8_e4m3fn), scale


def _round_to_fp8(model):
    """Gives each projection, and each expert's, the values that FP8 can store."""
    slow_the_decays(model)
    for name, tensor in model.state_dict().items():
        matrices = []
        if name.endswith("experts.gate_up_proj"):
            matrices = [half for expert in tensor for half in expert.chunk(2)]
        elif name.endswith("experts.down_proj"):
            matrices = list(tensor)
        elif "proj" in name:
            matrices = [tensor]
        else:
            tensor.copy_(tensor.half())  # The converter stores the other matrices in FP16.
        for matrix in matrices:
            values, scale = _to_fp8(matrix)
            matrix.copy_(values.float() * scale)


def _store_as_fp8(folder):
    """Rewrites a checkpoint as NVIDIA's ModelOpt does, with scales for inputs and the KV cache."""
    import torch
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if "proj" in name]:
        layer = name.removesuffix(".weight")
        tensors[name], tensors[f"{layer}.weight_scale"] = _to_fp8(tensors[name])
        tensors[f"{layer}.input_scale"] = torch.tensor(0.25)
        for kind in "kv":
            if layer.endswith(f".{kind}_proj"):
                tensors[f"{layer}.{kind}_scale"] = torch.tensor(0.5)
    save_file(tensors, path)

    config_path = folder / "config.json"
    config = json.loads(config_path.read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8"}
    config_path.write_text(json.dumps(config))


# The converter always merges the inputs of this one's DeltaNet, which build 9222 cannot read.
_QWEN35 = Recipe(
    "Qwen3_5ForCausalLM",
    # With a smaller epsilon, the norm of a head whose sum nearly cancels magnifies FP16 rounding.
    _QWEN35_CONFIG | {"intermediate_size": 224, "rms_norm_eps": 1e-4},
    adjust=slow_the_decays,
    edit_checkpoint=add_mtp_layer,
    flags=("--fuse-qkv",),
    in_build_9222=False,
    has_mtp=True,
)
_QWEN35_MOE = Recipe(
    "Qwen3_5MoeForCausalLM",
    _QWEN35_MOE_CONFIG,
    steady={"num_experts": 3},
    adjust=slow_the_decays,
    flags=("--fuse-gate-up-exps", "--no-mtp"),
    is_variant=True,
)

MODELS = {
    "merged-qwen35": _QWEN35,
    "fused-qwen35moe": _QWEN35_MOE,
    "fp8-qwen35moe": replace(
        _QWEN35_MOE,
        adjust=_round_to_fp8,
        edit_checkpoint=_store_as_fp8,
        flags=(*_QWEN35_MOE.flags, "--fuse-qkv", "--outtype", "auto"),  # Only auto keeps FP8.
        in_build_9222=False,
    ),
}

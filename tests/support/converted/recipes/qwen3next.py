"""Describes a small Qwen3-Next, with the MTP layer that transformers does not build."""

from dataclasses import replace

from tests.support.converted.recipe import Recipe

_CONFIG = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "full_attention_interval": 2,  # Build 9222 goes by this.
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,  # llama.cpp needs it to equal the keys'.
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 1024,
}


def slow_the_decays(model):
    """Makes the heads range from remembering hundreds of tokens to remembering a few."""
    import torch

    for name, tensor in model.state_dict().items():
        if name.endswith(".A_log"):
            tensor.copy_(torch.linspace(-5, 0, len(tensor)))


def add_mtp_layer(folder):
    """Adds a copy of the attention layer, under the makers' names."""
    import torch
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    tensors = load_file(path)
    for name, tensor in list(tensors.items()):
        if name.startswith("model.layers.1."):
            tensors[name.replace("model.layers.1.", "mtp.layers.0.")] = tensor.clone()
    width = _CONFIG["hidden_size"]
    generator = torch.Generator().manual_seed(0)
    tensors["mtp.fc.weight"] = torch.randn(width, 2 * width, generator=generator) / width**0.5
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{norm}.weight"] = 0.3 * torch.randn(width, generator=generator)
    save_file(tensors, path)


_QWEN3NEXT = Recipe(
    "Qwen3NextForCausalLM", _CONFIG, steady={"num_experts": 3}, adjust=slow_the_decays
)

MODELS = {
    # Build 9222 has no MTP layer for this architecture, so it runs the file without one.
    "qwen3next": replace(
        _QWEN3NEXT, edit_checkpoint=add_mtp_layer, has_mtp=True, in_build_9222=False
    ),
    "qwen3next-no-mtp": replace(_QWEN3NEXT, flags=("--no-mtp",), is_variant=True),
}

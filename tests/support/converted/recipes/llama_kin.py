"""Describes small models that differ little from Llama or from Qwen3."""

from tests.support.converted.recipe import Recipe
from tests.support.tiny import VOCAB

_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 160,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 5000.0,
    "factor": 64.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 2.0,
    "beta_slow": 0.25,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
    "llama_4_scaling_beta": 0.15,
}
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "out_hidden_size": 96,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
# These are the published sections, which need the published head size.
_VL_ROPE = {"rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
_VL_TEXT = _SIZES | {
    "vocab_size": VOCAB,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", **_VL_ROPE},
}
_VL_EXPERTS = {"moe_intermediate_size": 64, "num_experts": 6, "num_experts_per_tok": 3}


def _transpose_experts(folder):
    """The makers store each expert as [input, output], and the converter expects that."""
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    tensors = load_file(path)
    for name, tensor in tensors.items():
        if ".experts." in name:
            tensors[name] = tensor.transpose(1, 2).contiguous()
    save_file(tensors, path)


MODELS = {
    "smollm3": Recipe(
        "SmolLM3ForCausalLM",
        _SIZES
        | {"num_hidden_layers": 5, "hidden_size": 128, "intermediate_size": 96}
        | {"no_rope_layers": [1, 0, 1, 1, 0]},
        steady={"no_rope_layers": [1, 1, 1, 0, 1]},  # llama.cpp assumes this, whatever a file says.
    ),
    "mistral3": Recipe("Ministral3ForCausalLM", _SIZES | {"rope_parameters": _MINISTRAL_ROPE}),
    "minimax-m2": Recipe(
        "MiniMaxM2ForCausalLM",
        _SIZES
        | {
            "intermediate_size": 64,
            "num_local_experts": 6,
            "num_experts_per_tok": 3,
            "rotary_dim": 16,
            "scoring_func": "sigmoid",
            "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0},
        },
        steady={"num_local_experts": 3},
    ),
    "qwen3vl": Recipe(
        "Qwen3VLForConditionalGeneration",
        {"text_config": _VL_TEXT, "vision_config": _VISION},
        is_variant=True,
    ),
    "qwen3vlmoe": Recipe(
        "Qwen3VLMoeForConditionalGeneration",
        {"text_config": _VL_TEXT | _VL_EXPERTS, "vision_config": _VISION},
        steady={"text_config": _VL_TEXT | _VL_EXPERTS | {"num_experts": 3}},
        edit_checkpoint=_transpose_experts,
        is_variant=True,
    ),
}

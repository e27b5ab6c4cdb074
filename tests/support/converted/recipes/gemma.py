"""Describes small Gemma 3 and Gemma 4 models."""

import json

from tests.support.converted.recipe import Recipe
from tests.support.tiny import VOCAB

_SLIDING = "sliding_attention"
_FULL = "full_attention"

_GEMMA3 = {
    "num_hidden_layers": 7,  # The converter writes no pattern, so the sixth layer is global.
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "intermediate_size": 96,
    "sliding_window": 21,
    "max_position_embeddings": 1024,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 500.0},
        _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 20_000.0},
    },
}

_GEMMA4 = {
    "num_hidden_layers": 3,
    "layer_types": [_SLIDING, _SLIDING, _FULL],
    "hidden_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_global_key_value_heads": 1,
    "global_head_dim": 64,
    "attention_k_eq_v": True,
    "intermediate_size": 160,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 21,
    "max_position_embeddings": 1024,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 500.0},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 2000.0},
    },
}
_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}


def _keep_tokens_from_predicting_themselves(model):
    """A tied head finds the token's own embedding in the stream, unless the signs differ."""
    norm = model.model.norm.weight
    offset = 1 if model.config.model_type == "gemma3_text" else 0  # Gemma 3 adds 1 to the weight.
    norm[::2] = -norm[::2] - 2 * offset


def _adjust_deep_gemma3(model):
    """Lets each branch add less, or 62 random layers would amplify the KV cache's rounding."""
    _keep_tokens_from_predicting_themselves(model)
    for layer in model.model.layers:
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm):
            norm.weight[:] = 0.1 * (1 + norm.weight) - 1


def _adjust_gemma4(model):
    """Gives the attention scores and the router logits, which lack a scale, a size near 1."""
    _keep_tokens_from_predicting_themselves(model)
    for layer in model.model.layers:
        layer.self_attn.k_norm.weight *= layer.self_attn.head_dim**-0.5
        if model.config.enable_moe_block:
            layer.router.scale *= model.config.hidden_size**0.5


def _add_tokenizer_size(folder):
    """The converter cuts the embeddings to the size of this vocabulary."""
    vocabulary = {str(token): token for token in range(VOCAB)}
    tokenizer = {"model": {"vocab": vocabulary}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def _gemma3(config, adjust=_keep_tokens_from_predicting_themselves, **options):
    return Recipe(
        "Gemma3ForCausalLM",
        config,
        adjust=adjust,
        edit_checkpoint=_add_tokenizer_size,
        **options,
    )


def _gemma4(config, **options):
    return Recipe(
        "Gemma4ForCausalLM",
        config,
        adjust=_adjust_gemma4,
        edit_checkpoint=_add_tokenizer_size,
        **options,
    )


MODELS = {
    "gemma3": _gemma3(_GEMMA3),
    # llama.cpp knows the 27B, whose scores have another scale, by its number of layers.
    "gemma3-27b": _gemma3(
        _GEMMA3
        | {
            "num_hidden_layers": 62,
            "hidden_size": 32,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "query_pre_attn_scalar": 16,
            "intermediate_size": 32,
            "final_logit_softcapping": None,
        },
        adjust=_adjust_deep_gemma3,
        is_variant=True,
    ),
    "gemma4-moe": _gemma4(_GEMMA4 | _EXPERTS, steady={"num_experts": 3}),
    # It has the real models' heads.
    "gemma4-dense": _gemma4(
        _GEMMA4
        | {
            "num_hidden_layers": 2,
            "layer_types": [_SLIDING, _FULL],
            "hidden_size": 64,
            "head_dim": 256,
            "global_head_dim": 512,
        },
        is_variant=True,
    ),
    # Its global layer has a projection for the values, which the converter joins with q and k.
    "gemma4-fused-qkv": _gemma4(
        _GEMMA4 | {"attention_k_eq_v": False, "tie_word_embeddings": False},
        flags=("--fuse-qkv",),
        in_build_9222=False,
        is_variant=True,
    ),
}

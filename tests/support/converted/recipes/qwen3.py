"""Describes a small Qwen3 MoE."""

from tests.support.converted.recipe import Recipe

MODELS = {
    "converted-qwen3moe": Recipe(
        "Qwen3MoeForCausalLM",
        {
            "num_hidden_layers": 2,
            "hidden_size": 96,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "moe_intermediate_size": 64,
            "num_experts": 6,
            "num_experts_per_tok": 3,
            "norm_topk_prob": True,
            "max_position_embeddings": 1024,
        },
        steady={"num_experts": 3},
    ),
}

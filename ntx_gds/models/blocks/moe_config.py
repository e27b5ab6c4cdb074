"""Reads the hyperparameters of a mixture of experts (MoE) from the GGUF metadata."""

import math
from typing import NamedTuple

import numpy as np

from ntx_gds.backend.ops.activation import SWIGLU, Activation
from ntx_gds.backend.ops.moe import RouterConfig, Scoring
from ntx_gds.models.metadata import MAX_EXPERTS, MAX_FF, Metadata, damaged

_MAX_GATING_FUNC = 255

_MAX_SHARED_EXPERTS = 64
_MIN_SWIGLU_LIMIT = 1e-6  # llama.cpp takes a smaller one for none.


class MoeConfig(NamedTuple):
    """Describes a MoE block.

    Attributes:
        n_ff: The intermediate size of each routed expert.
        n_ff_shared: That of the shared expert, which every row uses. It is 0 if there is none.
        has_shared_expert_gate: A sigmoid gate weighs the shared expert's output.
        has_score_bias: `exp_probs_b` adds to the router's scores, for the selection alone.
        has_biases: The router and the experts' linear layers have biases.
        activation: That of the routed experts.
        shared_activation: That of the shared expert.
        lookup_tokens: If this is not 0, `ffn_gate_tid2eid` names the experts of so many tokens,
            and the router only weighs them.
        has_router_norm: The router reads its own norm of the input, `ffn_gate_inp.scale`.
    """

    n_expert: int
    n_ff: int
    router: RouterConfig
    n_ff_shared: int = 0
    has_shared_expert_gate: bool = False
    has_score_bias: bool = False
    has_biases: bool = False
    activation: Activation = SWIGLU
    shared_activation: Activation = SWIGLU
    lookup_tokens: int = 0
    has_router_norm: bool = False


def read_softmax_moe(
    metadata: Metadata, *, n_ff_key: str = "expert_feed_forward_length"
) -> MoeConfig:
    """Reads a Mixtral-style MoE, whose weights are a softmax over the top-k router logits."""
    n_expert = metadata.size("expert_count", MAX_EXPERTS, default=0)
    router = RouterConfig(top_k=metadata.size("expert_used_count", n_expert))
    return MoeConfig(n_expert, metadata.size(n_ff_key, MAX_FF), router)


def read_deepseek_moe(metadata: Metadata, *, sigmoid_by_default: bool) -> MoeConfig:
    """Reads a DeepSeek-style MoE, whose file states its gating function, groups and norm."""
    n_expert = metadata.size("expert_count", MAX_EXPERTS, default=0)
    n_ff = metadata.size("expert_feed_forward_length", MAX_FF)
    gating_func = metadata.count("expert_gating_func", _MAX_GATING_FUNC)
    if not gating_func:
        gating_func = Scoring.SIGMOID if sigmoid_by_default else Scoring.SOFTMAX
    n_group = metadata.count("expert_group_count", n_expert) or 1
    is_supported = gating_func == Scoring.SIGMOID or (gating_func in list(Scoring) and n_group == 1)
    if not is_supported:
        raise metadata.unsupported(
            f"with expert_gating_func {gating_func} over {n_group} groups of experts"
        )

    router = RouterConfig(
        top_k=metadata.size("expert_used_count", n_expert),
        scoring=Scoring(gating_func),
        renormalize=metadata.flag("expert_weights_norm", default=False),
        scale=metadata.multiplier("expert_weights_scale"),
        n_group=n_group,
        topk_group=metadata.size("expert_group_used_count", n_group) if n_group > 1 else 1,
    )
    eligible_experts = n_expert // n_group * router.topk_group
    if n_expert % n_group or router.top_k > eligible_experts:
        raise damaged(
            metadata.file,
            f"it picks {router.top_k} of {n_expert} experts "
            f"from {router.topk_group} of {n_group} groups",
        )

    # Several shared experts are stored as one wide one.
    n_shared_experts = metadata.count("expert_shared_count", _MAX_SHARED_EXPERTS)
    return MoeConfig(
        n_expert=n_expert,
        n_ff=n_ff,
        router=router,
        n_ff_shared=n_ff * n_shared_experts,
        has_score_bias=router.scoring is not Scoring.SOFTMAX,
    )


def with_swiglu_limits(config: MoeConfig, metadata: Metadata, layer: int) -> MoeConfig:
    """Returns the config with one layer's clamped SwiGLUs, as DeepSeek-V4 and GLM-5.3 have them.

    A dense layer takes the result's `shared_activation`.
    """
    limit = _read_swiglu_limit(metadata, "swiglu_clamp_exp", layer, default=0.0)
    shared_limit = _read_swiglu_limit(metadata, "swiglu_clamp_shexp", layer, default=limit)
    return config._replace(
        activation=Activation(limit=limit), shared_activation=Activation(limit=shared_limit)
    )


def _read_swiglu_limit(metadata: Metadata, key: str, layer: int, *, default: float) -> float:
    """Reads a key that has one number for all layers, or one for each."""
    file = metadata.file
    full_key = f"{metadata.architecture}.{key}"
    if metadata.is_list(key):
        limits = file.numbers(full_key)
        if layer >= len(limits):
            raise damaged(file, f"{full_key} has no value for layer {layer}")
        limit = float(limits[layer])
    else:
        limit = file.number(full_key, default)
    if not math.isfinite(limit) or limit > np.finfo(np.float32).max:
        raise damaged(file, f"{full_key} is {limit}, but must be a finite number")
    return limit if limit > _MIN_SWIGLU_LIMIT else 0.0

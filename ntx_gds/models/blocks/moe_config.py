"""Reads the hyperparameters of a mixture of experts (MoE) from the GGUF metadata."""

from typing import NamedTuple

from ntx_gds.backend.ops.moe import RouterConfig
from ntx_gds.models.metadata import MAX_EXPERTS, MAX_FF, Metadata, damaged

# These are values of the key `expert_gating_func`.
_SOFTMAX = 1
_SIGMOID = 2
_MAX_GATING_FUNC = 255

_MAX_SHARED_EXPERTS = 64


class MoeConfig(NamedTuple):
    """Describes a MoE block.

    Attributes:
        n_ff: The intermediate size of each routed expert.
        n_ff_shared: That of the shared expert, which every row uses. It is 0 if there is none.
        has_shared_expert_gate: A sigmoid gate weighs the shared expert's output.
        has_score_bias: `exp_probs_b` adds to the router's scores, for the selection alone.
        has_biases: The router and the experts' linear layers have biases.
        clamped_swiglu: The experts use gpt-oss's activation.
    """

    n_expert: int
    n_ff: int
    router: RouterConfig
    n_ff_shared: int = 0
    has_shared_expert_gate: bool = False
    has_score_bias: bool = False
    has_biases: bool = False
    clamped_swiglu: bool = False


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
        gating_func = _SIGMOID if sigmoid_by_default else _SOFTMAX
    n_group = metadata.count("expert_group_count", n_expert) or 1
    is_supported = gating_func == _SIGMOID or (gating_func == _SOFTMAX and n_group == 1)
    if not is_supported:
        raise metadata.unsupported(
            f"with expert_gating_func {gating_func} over {n_group} groups of experts"
        )

    router = RouterConfig(
        top_k=metadata.size("expert_used_count", n_expert),
        sigmoid=gating_func == _SIGMOID,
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
        has_score_bias=router.sigmoid,
    )

"""gpt-oss: attention with sinks, by turns over a window and over everything; clamped experts with biases."""

from ntx_gds.models.blocks.attention import Attention
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.moe import MoE, read_experts
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.rope import read_rope
from ntx_gds.models.spec import ModelSpec, read_dims
from ntx_gds.models.tensor_map import TensorMap


def build(metadata: Metadata, outer: TensorMap) -> ModelSpec:
    dims = read_dims(metadata, rope_neox=True, dense=False)
    experts = read_experts(metadata)._replace(biased=True, clamped=True)
    window, period = (
        metadata.size("attention.sliding_window", 1 << 24),
        metadata.size("attention.sliding_window_pattern", 1024, 2),
    )
    if (
        metadata.positive(
            "rope.freq_base_swa", base := metadata.positive("rope.freq_base", 10_000.0)
        )
        != base
    ):
        raise metadata.unsupported("with another rope for its windows")

    def layer(tensor_map: TensorMap, number: int) -> tuple[Block, Block]:
        attention = Attention(
            tensor_map, dims, sinks=True, window=window if (number + 1) % period else 0
        )
        return attention, MoE(tensor_map, dims.n_embd, experts, "post_attention_norm")

    return ModelSpec(dims, read_rope(metadata, dims.head_dim), layer)

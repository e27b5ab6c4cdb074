"""What an architecture's file gives: sizes, rope, and the blocks of any layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ntx_gds.backend.ops.core import Dims
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.metadata import Metadata, damaged
from ntx_gds.models.rope import Rope
from ntx_gds.models.tensor_map import TensorMap


@dataclass(frozen=True)
class ModelSpec:
    dims: Dims
    rope: Rope
    layer: Callable[[TensorMap, int], tuple[Block, Block]]  # from a layer's tensors and number
    scales: Mapping[str, float] = field(
        default_factory=dict
    )  # on the outputs of linear layers, by their names
    supports_mtp: bool = (
        False  # layers past the last are for multi-token prediction, and are made like any other
    )


def read_dims(metadata: Metadata, *, rope_neox: bool, dense: bool = True) -> Dims:
    """Of ordinary attention. `ffn` is a dense block's, and 0 if there are none."""
    n_embd, heads = (
        metadata.size("embedding_length", 1 << 16),
        metadata.size("attention.head_count", 1024),
    )
    dims = Dims(
        n_embd=n_embd,
        heads=heads,
        kv_heads=metadata.size("attention.head_count_kv", heads, heads),
        head_dim=metadata.size("attention.key_length", 1024, n_embd // heads),
        n_ff=metadata.size("feed_forward_length", 1 << 20) if dense else 0,
        vocab_size=metadata.file.tensors["token_embd.weight"].shape[0],
        eps=metadata.positive("attention.layer_norm_rms_epsilon"),
        rope_neox=rope_neox,
    )
    if heads % dims.kv_heads or dims.head_dim % 2:
        raise damaged(
            metadata.file,
            f"it has {heads} heads of size {dims.head_dim} over {dims.kv_heads} KV heads",
        )
    return dims

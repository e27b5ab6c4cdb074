"""What an architecture's file gives: sizes, rope, and the blocks of any layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ntx_gds.backend.ops.core import Dims
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.metadata import Keys, damaged
from ntx_gds.models.rope import Rope
from ntx_gds.models.tensor_map import Inventory


@dataclass(frozen=True)
class Diagram:
    dims: Dims
    rope: Rope
    layer: Callable[[Inventory, int], tuple[Block, Block]]  # from a layer's tensors and number
    scales: Mapping[str, float] = field(default_factory=dict)  # on the outputs of linear layers, by their names
    predicts: bool = False  # layers past the last are for multi-token prediction, and are made like any other


def read_dims(keys: Keys, *, rope_halves: bool, dense: bool = True) -> Dims:
    """Of ordinary attention. `ffn` is a dense block's, and 0 if there are none."""
    width, heads = keys.size("embedding_length", 1 << 16), keys.size("attention.head_count", 1024)
    dims = Dims(
        width=width,
        heads=heads,
        kv_heads=keys.size("attention.head_count_kv", heads, heads),
        head_size=keys.size("attention.key_length", 1024, width // heads),
        ffn=keys.size("feed_forward_length", 1 << 20) if dense else 0,
        vocabulary=keys.file.tensors["token_embd.weight"].shape[0],
        eps=keys.positive("attention.layer_norm_rms_epsilon"),
        rope_halves=rope_halves,
    )
    if heads % dims.kv_heads or dims.head_size % 2:
        raise damaged(keys.file, f"it has {heads} heads of size {dims.head_size} over {dims.kv_heads} KV heads")
    return dims

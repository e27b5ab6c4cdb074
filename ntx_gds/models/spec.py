"""An architecture describes a model by its dimensions, its RoPE and the blocks of each layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ntx_gds.backend.ops.core import Dims
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.blocks.streams.base import StreamMixer
from ntx_gds.models.metadata import MAX_EMBD, MAX_FF, MAX_HEAD_DIM, MAX_HEADS, Metadata, damaged
from ntx_gds.models.rope import Rope
from ntx_gds.models.tensor_map import TensorMap

# A layer is its blocks in order. Most have an attention block and a feed-forward block.
Layer = tuple[Block, ...]


@dataclass(frozen=True)
class ModelSpec:
    """Holds all that `Decoder` needs from an architecture.

    Attributes:
        rope: The RoPE that the file's main keys describe. Each block declares those that it uses.
        build_layer: Makes a layer from its tensors and its index.
        scales: Factors on the outputs of linear layers, by name, such as `attn_output`.
        supports_mtp: The layers after the last one are for multi-token prediction (MTP), and
            `build_layer` makes them like any other.
        head_mixer: If the residual has several streams, this mixes them for the LM head. Each
            starts as the token's embedding.
        build_mtp_mixer: If the MTP layer runs on all those streams, this makes the mixer of its
            output from its tensors. Otherwise that layer has one stream.
        embedding_scale: A factor on the embeddings of a single stream.
        logit_soft_cap: If this is not 0, each logit becomes cap * tanh(logit / cap).
        kv_tags: They name arithmetic that an earlier release lacked for this file, so that the KV
            which that release stored on disk is not reused.
        trained_context: It replaces a `context_length` that is known to be wrong.
    """

    dims: Dims
    rope: Rope
    build_layer: Callable[[TensorMap, int], Layer]
    scales: Mapping[str, float] = field(default_factory=dict)
    supports_mtp: bool = False
    head_mixer: StreamMixer | None = None
    build_mtp_mixer: Callable[[TensorMap], StreamMixer] | None = None
    embedding_scale: float = 1.0
    logit_soft_cap: float = 0.0
    kv_tags: tuple[str, ...] = ()
    trained_context: int | None = None

    @property
    def n_streams(self) -> int:
        return self.head_mixer.n_streams if self.head_mixer else 1

    @property
    def residual_dim(self) -> int:
        """Returns the number of values in a row of the residual, over all its streams."""
        return self.n_streams * self.dims.n_embd


def read_dims(
    metadata: Metadata, *, rope_neox: bool, has_dense_ffn: bool = True, n_head_kv: int | None = None
) -> Dims:
    """Reads the dimensions of a model with grouped-query attention.

    `n_ff` is that of a dense feed-forward block, and is 0 if the model has none. If the layers
    differ in their KV heads, `n_head_kv` gives one layer's.
    """
    n_embd = metadata.size("embedding_length", MAX_EMBD)
    heads = metadata.size("attention.head_count", MAX_HEADS)
    dims = Dims(
        n_embd=n_embd,
        n_head=heads,
        n_head_kv=n_head_kv or metadata.size("attention.head_count_kv", heads, default=heads),
        head_dim=metadata.size("attention.key_length", MAX_HEAD_DIM, default=n_embd // heads),
        n_ff=metadata.size("feed_forward_length", MAX_FF) if has_dense_ffn else 0,
        vocab_size=metadata.file.tensors["token_embd.weight"].shape[0],
        eps=metadata.positive("attention.layer_norm_rms_epsilon"),
        rope_neox=rope_neox,
    )
    if heads % dims.n_head_kv or dims.head_dim % 2:
        raise damaged(
            metadata.file,
            f"it has {heads} heads of size {dims.head_dim} over {dims.n_head_kv} KV heads",
        )
    return dims

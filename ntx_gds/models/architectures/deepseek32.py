"""DeepSeek-V3.2 and GLM-5 are DeepSeek-V3 with sparse attention, whose keys an indexer picks.

From GLM-5.2 on, most layers have no indexer, and reuse the picks of the last layer that has one.
"""

from dataclasses import replace

from ntx_gds.models.architectures.deepseek2 import read_mla
from ntx_gds.models.blocks.feed_forward import FeedForward
from ntx_gds.models.blocks.indexer import (
    INDEXER_TYPES_KEY,
    SharedPicks,
    TokenIndexer,
    read_indexer_dims,
    read_indexer_types,
)
from ntx_gds.models.blocks.mla import MLA
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_deepseek_moe
from ntx_gds.models.blocks.residual import Residual
from ntx_gds.models.metadata import MAX_CONTEXT, MAX_LAYERS, Metadata, damaged
from ntx_gds.models.spec import Layer, ModelSpec
from ntx_gds.models.tensor_map import TensorMap
from ntx_gds.weights.units import Unit

_GLM_5_2_CONTEXT = 1 << 20


def build(metadata: Metadata, model_tensors: TensorMap) -> ModelSpec:
    dims, rope, mla = read_mla(metadata)
    indexer_dims = replace(
        read_indexer_dims(metadata),
        q_input_dim=mla.q_lora_rank,
        rope_neox=metadata.architecture == "deepseek32",
    )
    if not mla.q_lora_rank or rope.rotary_dim > indexer_dims.head_dim:
        raise damaged(
            metadata.file,
            f"its indexer rotates {rope.rotary_dim} of a head's {indexer_dims.head_dim} values, "
            f"and makes its queries from {mla.q_lora_rank}",
        )
    has_indexer = _read_indexer_layers(metadata)
    n_dense_layers = metadata.count("leading_dense_block_count", MAX_LAYERS)
    moe = read_deepseek_moe(metadata, sigmoid_by_default=True)
    indexed_units: list[Unit] = []

    def build_attention(tensors: TensorMap, index: int) -> Residual:
        indexer: TokenIndexer | SharedPicks | None
        if index >= len(has_indexer):  # The MTP layer has a text of its own, and so its own picks.
            is_indexed = "indexer.attn_k.weight" in tensors
            indexer = TokenIndexer(tensors, indexer_dims, rope) if is_indexed else None
        elif has_indexer[index]:
            indexer = TokenIndexer(tensors, indexer_dims, rope)
        else:
            indexer = SharedPicks(indexer_dims, sources=tuple(indexed_units))
            # Some files fill such a layer with an indexer that nothing runs.
            tensors.ignore_rest("indexer.")

        block = Residual(tensors, "attn_norm", MLA(tensors, dims, rope, mla, indexer))
        if isinstance(indexer, TokenIndexer):
            indexed_units.append(block.unit)
        return block

    def build_layer(tensors: TensorMap, index: int) -> Layer:
        is_dense = index < n_dense_layers
        attention = build_attention(tensors, index)
        ffn = FeedForward(tensors, dims) if is_dense else MoE(tensors, dims.n_embd, moe)
        return attention, Residual(tensors, "ffn_norm", ffn)

    return ModelSpec(dims, rope, build_layer, supports_mtp=True)


def _read_indexer_layers(metadata: Metadata) -> list[bool]:
    """Tells for each layer, but for the MTP layers, whether it has an indexer."""
    n_layer = metadata.n_layer()
    if metadata.architecture == "deepseek32":
        return [True] * n_layer
    if INDEXER_TYPES_KEY not in metadata:
        # Early files lack the key. As in llama.cpp, GLM-5.2 is then told by its context length.
        is_glm_5_2 = metadata.size("context_length", MAX_CONTEXT) >= _GLM_5_2_CONTEXT
        return [not is_glm_5_2 or layer < 2 or layer % 4 == 2 for layer in range(n_layer)]

    has_indexer = read_indexer_types(metadata)
    if not has_indexer[0]:
        raise damaged(metadata.file, f"{INDEXER_TYPES_KEY} gives the first layer no indexer")
    return has_indexer

"""What an engine holds on the device besides weights."""

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.core import LOGIT_ROWS, PAGE_SIZE, TILE_FIELDS
from ntx_gds.kvcache.offloaded import SLOTS
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.capacity import Capacity
from ntx_gds.sizes import ceil_div
from ntx_gds.weights.experts.device_fetch import cache_state_layout


def kv_layout(model: Decoder, capacity: Capacity) -> Layout:
    layers = SLOTS if capacity.kv_in_ram else len(model.kv_blocks)
    return {"kv": ((layers * capacity.pages * PAGE_SIZE, model.dims.kv_slot_bytes), Type.I8)}


def state_layout(model: Decoder, capacity: Capacity) -> Layout:
    if not model.recurrent:
        return {}
    layers, dims = len(model.recurrent), model.recurrent[0].dims
    return {
        "states": ((layers * capacity.sequences, dims.state_floats), Type.F32),
        "records": ((layers * capacity.tree_nodes, dims.record_floats), Type.F32),
    }


def scratch_layout(model: Decoder, capacity: Capacity, chunk_rows: int) -> Layout:
    dims, (table,) = model.dims, model.embedding.tensors().values()
    page_rows = (
        0 if capacity.shared_pages is None else len(model.kv_blocks)
    )  # only a shared cache moves whole pages
    words = metadata_words(
        capacity.rows, capacity.tree_nodes, capacity.sequences, capacity.pages_per_sequence
    )
    return {
        "moved_entries": (
            (max(capacity.tree_nodes, page_rows * PAGE_SIZE), dims.kv_slot_bytes),
            Type.I8,
        ),
        "x": ((capacity.rows, dims.n_embd), Type.F32),
        **model.scratch(capacity.rows, chunk_rows),
        **(cache_state_layout(model.expert_layers) if model.expert_layers else {}),
        "angles": ((capacity.context + capacity.tree_nodes, model.rope.size // 2, 2), Type.F32),
        "embedded": ((chunk_rows, dims.n_embd), table.type),
        "description": ((words,), Type.I32),
        "indices": ((max(LOGIT_ROWS, 2 * capacity.tree_nodes, page_rows),), Type.I32),
        "picked": ((LOGIT_ROWS, dims.n_embd), Type.F32),
        "logits": ((LOGIT_ROWS, dims.vocab_size), Type.F32),
        **{f"{name}.scale": ((1,), Type.F32) for name in model.scales},
    }


def metadata_words(rows: int, tree_nodes: int, sequences: int, table_pitch: int) -> int:
    return rows * (3 + ceil_div(tree_nodes, 32) + TILE_FIELDS) + sequences * (2 + table_pitch)

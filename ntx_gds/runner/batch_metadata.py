"""Uploads a batch's attention metadata in one copy, and cuts the batch into chunks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.core import FEW_ROWS, TILE_FIELDS, Ops, Rows
from ntx_gds.backend.staging import Staging
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.rope import Rope
from ntx_gds.planner.buffers import ANGLES_ALIGNMENT, MASK_WORD_BITS, STATE_FIELDS
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.page_tables import PageTables
from ntx_gds.sizes import ceil_div, round_up

_WORD_BYTES = 4
_MASK_WORD = (1 << MASK_WORD_BITS) - 1


class _Chunk(NamedTuple):
    rows: range
    tiles_offset: int  # It counts words from the start of the upload.
    num_tiles: int
    tile_rows: int


def upload_metadata(
    batch: Batch,
    staging: Staging,
    ops: Ops,
    chunk_rows: int,
    max_pages: int,
    tree_nodes: int = 0,
    ropes: Sequence[Rope] = (),
    windows: Sequence[int] = (),
) -> tuple[Rows, ...]:
    """Queues the upload, and returns the batch's chunks of up to `chunk_rows` rows.

    The chunks hold only shapes and addresses. So one decode step's chunks equal the next one's,
    and they can be the key of a CUDA graph.

    Args:
        max_pages: The most pages that a sequence may have in one page group.
        tree_nodes: The size of the largest tree.
        ropes: The rows' angles in each of these go to the start of the device's buffer.
        windows: The sliding window of each page group from 1 on.
    """
    angles, angle_words = _write_angles(batch, ropes, staging)
    words: list[int] = []

    def append(values: list[int]) -> int:
        offset = angle_words + len(words)
        words.extend(values)
        return offset

    def on_device(offset: int, *shape: int) -> Tensor:
        return staging.device.view(_WORD_BYTES * offset, shape, Type.I32)

    mask_words = _words_per_mask(batch, tree_nodes)
    state_words = _state_words(batch)
    tokens_offset = append(batch.tokens)
    sequence_indices = _sequence_indices(batch)
    sequences_offset = append(sequence_indices)
    positions_offset = append(batch.positions)
    slot_mapping_offset = append(batch.slot_mapping)
    visible_offset = append(batch.visible)
    masks_offset = append(_split_masks(batch.tree_mask, mask_words))
    states_offset = append(state_words)
    chunks = []
    for rows in _chunk_ranges(batch, chunk_rows):
        tile_words, tile_rows = _attention_tiles(batch, rows, ops)
        tiles_offset = append(tile_words)
        chunks.append(_Chunk(rows, tiles_offset, len(tile_words) // TILE_FIELDS, tile_rows))

    host_words = staging.host().view(np.int32)
    window_slots_offset = angle_words + len(words)
    host_words.view(np.uint32)[angle_words:window_slots_offset] = words
    tables = PageTables(batch, max_pages, windows)
    window_slots_shape = (len(windows), len(batch.tokens))
    page_table_offset = window_slots_offset + len(windows) * len(batch.tokens)
    table_words = tables.write(host_words[page_table_offset:])
    window_slots = None
    if windows:
        slots = tables.window_slots(host_words[page_table_offset:], sequence_indices)
        host_words[window_slots_offset:page_table_offset] = slots.ravel()
        window_slots = on_device(window_slots_offset, *window_slots_shape)
    staging.send(_WORD_BYTES * (page_table_offset + table_words))

    num_sequences = len(batch.sequences)
    page_table = on_device(page_table_offset, num_sequences, tables.pitch)
    states = on_device(states_offset, num_sequences, STATE_FIELDS) if state_words else None
    device_chunks = []
    for chunk in chunks:
        first = chunk.rows.start
        size = len(chunk.rows)
        device_chunk = Rows(
            first=first,
            tokens=on_device(tokens_offset + first, size),
            sequences=on_device(sequences_offset + first, size),
            positions=on_device(positions_offset + first, size),
            slot_mapping=on_device(slot_mapping_offset + first, size),
            visible=on_device(visible_offset + first, size),
            tree_mask=on_device(masks_offset + first * mask_words, size, mask_words),
            page_table=page_table,
            tiles=on_device(chunk.tiles_offset, chunk.num_tiles, TILE_FIELDS),
            tile_rows=chunk.tile_rows,
            states=states,
            window_slots=window_slots,
            window_stride=tables.window_stride,
            cos_sin=tuple(table.rows(first, size) for table in angles),
            max_keys=_max_keys(batch, chunk.rows) if len(batch.tokens) > FEW_ROWS else 0,
        )
        device_chunks.append(device_chunk)
    return tuple(device_chunks)


def _write_angles(
    batch: Batch, ropes: Sequence[Rope], staging: Staging
) -> tuple[list[Tensor], int]:
    """Fills the start of the host's buffer. Returns each RoPE's table, and the words they take."""
    host_floats = staging.host().view(np.float32)
    tables = []
    start = 0
    for rope in ropes:
        num_rows = len(batch.positions)
        cos_sin = host_floats[start : start + num_rows * rope.rotary_dim].reshape(num_rows, -1, 2)
        rope.write_cos_sin(batch.positions, cos_sin)
        tables.append(staging.device.view(_WORD_BYTES * start, cos_sin.shape, Type.F32))
        start += round_up(cos_sin.size, ANGLES_ALIGNMENT)
    return tables, start


def _sequence_indices(batch: Batch) -> list[int]:
    indices = []
    for index, rows in _rows_by_sequence(batch, range(len(batch.tokens))).items():
        indices += [index] * len(rows)
    return indices


def _words_per_mask(batch: Batch, tree_nodes: int) -> int:
    """Gives all trees the width of the largest, so that they can share CUDA graphs."""
    num_bits = max(batch.tree_mask).bit_length()
    if not num_bits:
        return 0
    return ceil_div(max(num_bits, tree_nodes), MASK_WORD_BITS)


def _split_masks(masks: list[int], words_per_mask: int) -> list[int]:
    if not words_per_mask:
        return []
    shifts = range(0, words_per_mask * MASK_WORD_BITS, MASK_WORD_BITS)
    return [(mask >> shift) & _MASK_WORD for mask in masks for shift in shifts]


def _state_words(batch: Batch) -> list[int]:
    """Returns `Rows.states`, flattened. It is empty unless the model is recurrent."""
    words = []
    for sequence in batch.sequences:
        if sequence.state_slot >= 0:
            words.append(sequence.state_slot)
            words.append(sequence.first_record)
    return words


def _chunk_ranges(batch: Batch, chunk_rows: int) -> list[range]:
    """Cuts the batch every `chunk_rows` rows, and wherever a recurrent state is to be saved."""
    num_rows = len(batch.tokens)
    boundaries = set(range(0, num_rows, chunk_rows))
    boundaries.update(batch.snapshots)
    boundaries.add(num_rows)
    return [range(start, stop) for start, stop in pairwise(sorted(boundaries))]


def _attention_tiles(batch: Batch, chunk: range, ops: Ops) -> tuple[list[int], int]:
    """Groups each sequence's rows in the chunk into tiles.

    Returns `Rows.tiles`, flattened, and `Rows.tile_rows`.
    """
    rows_by_sequence = _rows_by_sequence(batch, chunk)
    tile_rows = ops.tile_rows(max(map(len, rows_by_sequence.values())))
    words: list[int] = []
    for sequence_index, rows in rows_by_sequence.items():
        for first in rows[::tile_rows]:
            stop = min(first + tile_rows, rows.stop)
            keys_any_row_sees = _max_keys(batch, range(first, stop))
            keys_all_rows_see = min(batch.visible[first:stop])
            words += (
                first - chunk.start,
                stop - first,
                sequence_index,
                keys_any_row_sees,
                keys_all_rows_see,
            )
    return words, tile_rows


def _max_keys(batch: Batch, rows: range) -> int:
    """Returns the end of the keys that any of these rows sees."""
    return max(batch.visible[row] + batch.tree_mask[row].bit_length() for row in rows)


def _rows_by_sequence(batch: Batch, chunk: range) -> dict[int, range]:
    """Maps the index of each sequence that has rows in the chunk to those rows."""
    rows_by_sequence = {}
    boundaries = [*batch.starts, len(batch.tokens)]
    for index, (start, stop) in enumerate(pairwise(boundaries)):
        rows = range(max(start, chunk.start), min(stop, chunk.stop))
        if rows:
            rows_by_sequence[index] = rows
    return rows_by_sequence

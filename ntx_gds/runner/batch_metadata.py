"""Moves a batch's description to the device."""

from collections.abc import Iterator
from itertools import accumulate, chain, pairwise

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.core import TILE_FIELDS, Ops, Rows
from ntx_gds.backend.staging import Staging
from ntx_gds.backend.tensor import Tensor
from ntx_gds.runner.batch import Batch
from ntx_gds.sizes import ceil_div


def upload_metadata(
    batch: Batch, staging: Staging, ops: Ops, chunk_rows: int, table_pitch: int, tree_nodes: int = 0
) -> tuple[Rows, ...]:
    """Returns the batch's chunks. They hold only shapes and addresses, so one token's equal the next one's."""
    count = len(batch.tokens)
    mask_bits = max(batch.tree_mask).bit_length()
    mask_words = ceil_div(
        mask_bits and max(mask_bits, tree_nodes), 32
    )  # one width for all trees, to share graphs
    masks = [
        mask >> 32 * word & 0xFFFFFFFF for mask in batch.tree_mask for word in range(mask_words)
    ]
    states = [
        word
        for each in batch.sequences
        if each.state_slot >= 0
        for word in (each.state_slot, each.first_record)
    ]
    spans = [
        range(*ends)
        for ends in pairwise(sorted({*range(0, count, chunk_rows), *batch.snapshots, count}))
    ]
    tilings = [_tiles(batch, span, ops) for span in spans]
    parts = [
        batch.positions,
        batch.slot_mapping,
        batch.visible,
        masks,
        states,
        *(tiles for tiles, _ in tilings),
    ]
    *offsets, table = accumulate(map(len, parts), initial=0)

    words = staging.host().view(np.uint32)
    words[:table] = list(chain.from_iterable(parts))
    for number, sequence in enumerate(batch.sequences):
        end = (start := table + number * table_pitch) + len(sequence.pages)
        words[start:end] = sequence.pages
    staging.send(4 * end)

    def at(word: int, *shape: int) -> Tensor:
        return staging.device.view(4 * word, shape, Type.I32)

    chunks, slots = [], at(offsets[4], len(batch.sequences), 2) if states else None
    for span, (tiles, tile_rows), tiles_at in zip(spans, tilings, offsets[5:], strict=True):
        first, size = span.start, len(span)
        positions, slot_mapping, visible = (at(offset + first, size) for offset in offsets[:3])
        tree_mask, pages = (
            at(offsets[3] + first * mask_words, size, mask_words),
            at(table, len(batch.sequences), table_pitch),
        )
        tiling = at(tiles_at, len(tiles) // TILE_FIELDS, TILE_FIELDS)
        chunks.append(
            Rows(
                first, positions, slot_mapping, visible, tree_mask, pages, tiling, tile_rows, slots
            )
        )
    return tuple(chunks)


def _tiles(batch: Batch, chunk: range, ops: Ops) -> tuple[list[int], int]:
    spans = list(_spans(batch, chunk))
    tile_rows = ops.tile_rows(max(len(span) for _, span in spans))
    fields: list[int] = []
    for sequence, span in spans:
        for first in span[::tile_rows]:
            rows = range(first, min(first + tile_rows, span.stop))
            keys = max(batch.visible[row] + batch.tree_mask[row].bit_length() for row in rows)
            fields += (
                first - chunk.start,
                len(rows),
                sequence,
                keys,
                min(batch.visible[first : rows.stop]),
            )
    return fields, tile_rows


def _spans(batch: Batch, chunk: range) -> Iterator[tuple[int, range]]:
    for sequence, (start, stop) in enumerate(
        zip(batch.starts, [*batch.starts[1:], len(batch.tokens)], strict=True)
    ):
        if span := range(max(start, chunk.start), min(stop, chunk.stop)):
            yield sequence, span

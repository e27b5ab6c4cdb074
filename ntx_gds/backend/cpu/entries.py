"""Specifies in NumPy which entries of a cache a row sees, and where they lie."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import as_array
from ntx_gds.backend.cpu.kv_cache import pack_values, unpack_tree_mask, unpack_values
from ntx_gds.backend.ops.core import PAGE_SIZE, KVType, Rows, kv_entry_bytes
from ntx_gds.backend.ops.sparse import Entries
from ntx_gds.backend.tensor import Tensor


class EntryPlaces(NamedTuple):
    """Says where some entries lie within one array of pages."""

    pages: Tensor
    offsets: Array  # in bytes, from the first page


def slots_of(cache: Tensor, entry_bytes: int) -> Array:
    """Returns a writable view of a cache with an entry for each token, as [page, slot, byte]."""
    own_bytes = as_array(cache)[:, : PAGE_SIZE * entry_bytes]
    return own_bytes.reshape(len(own_bytes), PAGE_SIZE, entry_bytes)


def store_in_slots(values: Array, rows: Rows, cache: Tensor, kv_type: KVType) -> None:
    """Stores each row's values, of any shape, in its KV slot of such a cache."""
    packed = pack_values(values, kv_type)
    entry_bytes = kv_entry_bytes(values[0].size, kv_type)
    pages, offsets = np.divmod(as_array(rows.slot_mapping), PAGE_SIZE)
    slots_of(cache, entry_bytes)[pages, offsets, : packed.shape[1]] = packed


def seen_keys(rows: Rows, row: int) -> Array:
    """Returns the key index of each token of a row's text, up to its own."""
    visible = as_array(rows.visible)[row]
    committed = np.arange(visible)
    if not rows.tree_mask.shape[1]:
        return committed
    (ancestors,) = unpack_tree_mask(as_array(rows.tree_mask)[row : row + 1])
    return np.concatenate([committed, visible + np.flatnonzero(ancestors)])


def seen_entries(rows: Rows, row: int, ratio: int) -> Array:
    """Returns the key indices of the entries that a row sees."""
    return seen_keys(rows, row)[ratio - 1 :: ratio]


def locate_entries(entries: Entries, rows: Rows, row: int, keys: Array) -> list[EntryPlaces]:
    """Finds a row's entries by their ascending key indices, and keeps their order."""
    entry_bytes = kv_entry_bytes(entries.values, entries.kv_type)
    sequence = as_array(rows.sequences)[row]

    def places(pages: Tensor, group: int, ratio: int, stride: int, keys: Array) -> EntryPlaces:
        page_table = as_array(rows.in_group(group).page_table)[sequence]
        page_starts = page_table[keys // PAGE_SIZE].astype(np.int64) * pages.row_bytes
        return EntryPlaces(pages, page_starts + keys % PAGE_SIZE // ratio * stride)

    if entries.tree_pages is None:
        return [places(entries.pages, entries.group, entries.ratio, entry_bytes, keys)]
    is_committed = keys < as_array(rows.visible)[row]
    return [
        places(entries.pages, entries.group, entries.ratio, entry_bytes, keys[is_committed]),
        places(
            entries.tree_pages, entries.tree_group, 1, entries.tree_slot_bytes, keys[~is_committed]
        ),
    ]


def read_entries(entries: Entries, rows: Rows, row: int, keys: Array) -> Array:
    """Returns a row's entries by their ascending key indices, as float32 [entry, value]."""
    entry_bytes = kv_entry_bytes(entries.values, entries.kv_type)
    parts = []
    for pages, offsets in locate_entries(entries, rows, row, keys):
        at_each_byte = sliding_window_view(as_array(pages).ravel(), entry_bytes)
        parts.append(at_each_byte[offsets])
    return unpack_values(np.concatenate(parts), entries.values, entries.kv_type)


def entry_addresses(entries: Entries, rows: Rows, row: int, keys: Array) -> Array:
    """Returns the int64 address of each of a row's entries, by their ascending key indices."""
    places = locate_entries(entries, rows, row, keys)
    return np.concatenate([pages.address + offsets for pages, offsets in places])

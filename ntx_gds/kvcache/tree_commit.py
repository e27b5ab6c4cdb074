"""Lists the copies that turn a path of a draft tree into committed text. It is pure arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

from ntx_gds.kvcache.layout import KVLayout
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.models.blocks.caches import CacheSpec

MAX_COPIES_PER_NODE = 2  # in one list: to a pooled cache, and to the node's new KV slot


class EntryCopy(NamedTuple):
    """Fills the entry of a KV slot in one cache from the leading bytes of an entry in another."""

    source: CacheSpec
    source_slot: int
    target: CacheSpec
    target_slot: int


def commit_copies(
    layout: KVLayout, sequence: CachedSequence, path: Sequence[int]
) -> list[list[EntryCopy]]:
    """Returns a list for each of the model's caches that has entries to copy.

    A list must run in order, as a copy may overwrite an earlier one's source. The lists are
    independent. `path` has the indices of the tree's nodes, from the root down.
    """
    pooled_caches = {spec.tree_cache: spec for spec in layout.stored_places if spec.tree_cache}
    start = sequence.length
    if not pooled_caches and list(path) == list(range(len(path))):
        return []

    groups = range(1 + len(layout.windows))
    old_slots = [[sequence.kv_slot(start + node, group) for node in path] for group in groups]
    positions = range(start, start + len(path))
    new_slots = [[sequence.kv_slot(index, group) for index in positions] for group in groups]

    lists = []
    for spec, place in layout.stored_places.items():
        if spec.tree_cache:
            continue
        pooled = pooled_caches.get(spec)
        copies = []
        for depth, position in enumerate(positions):
            old_slot = old_slots[place.group][depth]
            new_slot = new_slots[place.group][depth]
            if pooled and (position + 1) % pooled.ratio == 0:
                pooled_slot = new_slots[layout.places[pooled].group][depth]
                copies.append(EntryCopy(spec, old_slot, pooled, pooled_slot))
            if old_slot != new_slot:
                copies.append(EntryCopy(spec, old_slot, spec, new_slot))
        if copies:
            lists.append(copies)
    return lists

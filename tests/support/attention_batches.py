"""These batches and KV caches are shared by the tests of attention kernels."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ntx_gds.backend.cpu.kv_cache import pack_kv, unpack_tree_mask
from ntx_gds.backend.ops.core import PAGE_SIZE, Dims, Rows
from ntx_gds.backend.staging import Staging
from ntx_gds.kvcache.pages import CachedSequence, PagePool
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.batch_metadata import upload_metadata

PAGES = 128
KV_SLOTS = PAGES * PAGE_SIZE
CHUNK_ROWS = 512
OTHER_LAYERS_BYTES = 48

# This is each node's parent in a random tree of 45 nodes.
TREE = [-1, *np.random.default_rng(1).integers(0, np.arange(1, 45)).tolist()]

# A sequence is its number of cached tokens, and then a number of new tokens or a tree's parents.
BATCHES = {
    "first-token": [(0, 1)],
    "decode": [(200, 1)],
    "long-decode": [(1100, 1)],
    "several-decodes": [(15, 1), (16, 1), (700, 2)],
    "prompt": [(0, 70)],
    "late-prompt": [(500, 9)],
    "mixed-with-tree": [(33, 1), (60, TREE), (3, 21)],
}


class UploadedBatch(NamedTuple):
    rows: Rows
    cached_slots: list[int]  # the KV slots of the cached tokens, sequence by sequence
    new_slots: list[int]  # the KV slot of each row


def add_rows(batch, pool, sequence, new):
    """Adds `new`, which is a number of tokens or a tree's parents, to a sequence in the batch."""
    if isinstance(new, int):
        batch.append(pool, sequence, [0] * new)
    else:
        batch.grow_tree(pool, sequence, [0] * len(new), new)


def upload_batch(bench, sequences):
    """Uploads the metadata of one of BATCHES, whose sequences get shuffled pages."""
    pool = PagePool(PAGES)
    bench.rng.shuffle(pool.free_pages)
    batch = Batch()
    cached_slots = []
    for num_cached, new in sequences:
        sequence = CachedSequence()
        Batch().append(pool, sequence, [0] * num_cached)
        cached_slots += map(sequence.kv_slot, range(num_cached))
        add_rows(batch, pool, sequence, new)

    staging = Staging(bench.backend, bench.backend.alloc(1 << 16))
    (rows,) = upload_metadata(batch, staging, bench.ops, CHUNK_ROWS, PAGES)
    return UploadedBatch(rows, cached_slots, batch.slot_mapping)


def seen_by_rows(bench, rows):
    """Returns the key indices that each row sees."""
    visible = bench.get_ints(rows.visible)
    if not rows.tree_mask.nbytes:
        return [np.arange(count) for count in visible]
    masks = unpack_tree_mask(bench.get_ints(rows.tree_mask))
    return [
        np.concatenate([np.arange(count), count + np.flatnonzero(mask)])
        for count, mask in zip(visible, masks, strict=True)
    ]


def random_picks(bench, rows, top_k, ratio=1):
    """Uploads picks of up to `top_k` of the entries that each row sees."""
    picks = np.full((rows.size, top_k), -1)
    for row, keys in enumerate(seen_by_rows(bench, rows)):
        picked = np.sort(bench.rng.permutation(keys[ratio - 1 :: ratio])[:top_k])
        picks[row, : len(picked)] = picked
    return bench.put(picks)


def put_cache(bench, entries):
    """Uploads a cache of [KV slot, byte], with other layers' bytes, all NaN, between its pages."""
    pages = entries.reshape(PAGES, -1)
    return bench.put(np.pad(pages, ((0, 0), (0, OTHER_LAYERS_BYTES)), constant_values=0xFF))


def get_cache(bench, cache):
    """Undoes `put_cache`, and checks that the other layers' bytes are as they were."""
    pages = bench.get(cache).reshape(cache.shape)
    assert (pages[:, -OTHER_LAYERS_BYTES:] == 0xFF).all()
    return pages[:, :-OTHER_LAYERS_BYTES].reshape(KV_SLOTS, -1)


def cache_with(kv, slots, dims):
    """Returns a KV cache on the host that has `kv` in these slots, and NaN in all others."""
    cache = np.full((KV_SLOTS, dims.kv_slot_bytes), 0xFF, np.uint8)
    packed = pack_kv(kv, dims)
    cache[slots, : packed.shape[1]] = packed
    return cache


def dims_with(gqa, *other_layers, **changes):
    """Returns the sizes of a small model whose own heads are those of this layer."""
    dims = Dims(
        n_embd=256,
        n_head=gqa.n_head,
        n_head_kv=gqa.n_head_kv,
        head_dim=gqa.head_dim,
        n_ff=256,
        vocab_size=300,
        eps=1e-5,
        rope_neox=True,
        extras=(gqa, *other_layers),
    )
    return replace(dims, **changes)

"""These batches are shared by the tests of attention kernels."""

import numpy as np

from ntx_gds.backend.staging import Staging
from ntx_gds.kvcache.pages import CachedSequence, PagePool
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.batch_metadata import upload_metadata

PAGES = 128
TREE = [-1, *(int(parent) for parent in np.random.default_rng(1).integers(0, np.arange(1, 45)))]
BATCHES = {
    "first-token": [(0, 1)],
    "decode": [(200, 1)],
    "long-decode": [(1100, 1)],
    "several-decodes": [(15, 1), (16, 1), (700, 2)],
    "prompt": [(0, 70)],
    "late-prompt": [(500, 9)],
    "mixed-with-tree": [(33, 1), (60, TREE), (3, 21)],
}


def describe(b, sequences):
    """Rows for sequences whose pages are shuffled, and the entries that they have already filled."""
    pool, batch, filled = PagePool(PAGES), Batch(), []
    b.rng.shuffle(pool.free)
    for cached, new in sequences:
        sequence = CachedSequence()
        Batch().append(pool, sequence, [0] * cached)
        filled += map(sequence.kv_slot, range(cached))
        if isinstance(new, int):
            batch.append(pool, sequence, [0] * new)
        else:
            batch.grow_tree(pool, sequence, [0] * len(new), new)
    (rows,) = upload_metadata(
        batch, Staging(b.backend, b.backend.alloc(1 << 16)), b.ops, 512, PAGES
    )
    return rows, filled, batch.slot_mapping

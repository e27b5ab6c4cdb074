from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cpu.core import pack_entries, unpack_entries
from ntx_gds.backend.ops.core import PAGE_SIZE, Dims
from tests.support.attention_batches import BATCHES, PAGES, describe
from tests.support.backends import error

DIMS = Dims(
    n_embd=256,
    heads=8,
    kv_heads=2,
    head_dim=128,
    n_ff=256,
    vocab_size=300,
    eps=1e-5,
    rope_neox=False,
)
# Each sequence: tokens already cached, then a count of new ones or a tree's parents.


def attend(both, dims, sequences):
    def case(b):
        rows, filled, new = describe(b, sequences)
        cache = np.full(
            (PAGES * PAGE_SIZE, dims.kv_slot_bytes), 0xFF, np.uint8
        )  # NaN where nothing was written
        entries = pack_entries(
            b.rng.normal(size=(len(filled + new), 2, dims.kv_heads, dims.head_dim)), dims
        )
        cache[filled + new, : entries.shape[1]] = entries
        q, cache = b.normal(len(new), dims.heads * dims.head_dim, std=3), b.put(cache)
        results = [b.poison(*q.shape), q]  # the second in place
        for out in results:
            b.ops.attention(q, rows, cache, out)
        assert np.array_equal(*map(b.get, results))
        return b.get(results[0]).reshape(-1, dims.head_dim)

    return error(*both(case, dims, 128))


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_batches(both, name, kv_type):
    assert attend(both, replace(DIMS, kv_type=kv_type), BATCHES[name]) < 5e-3


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"),
    [(9, 3, 64), (2, 2, 80), (7, 1, 96), (2, 1, 256), (20, 1, 32)],
)
def test_head_shapes(both, heads, kv_heads, head_dim):
    dims = replace(DIMS, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    for name in ("long-decode", "mixed-with-tree"):
        assert attend(both, dims, BATCHES[name]) < 5e-3


@pytest.mark.parametrize("name", ["decode", "mixed-with-tree"])
@pytest.mark.parametrize(
    ("halves", "head_norms", "kv_type", "head_dim"),
    [
        (False, False, "f16", 128),
        (True, False, "f16", 80),
        (True, True, "f16", 256),
        (False, False, "q8_0", 96),
    ],
)
def test_project_qkv(both, name, halves, head_norms, kv_type, head_dim):
    dims = replace(DIMS, heads=4, rope_neox=halves, kv_type=kv_type, head_dim=head_dim)

    def case(b):
        rows, _, new = describe(b, BATCHES[name])
        kinds = (Type.Q4_K, dims.heads), (Type.Q8_0, dims.kv_heads), (Type.Q6_K, dims.kv_heads)
        qkv = tuple(b.layer(kind, heads * head_dim, 256, extras=True) for kind, heads in kinds)
        norms = (b.normal(head_dim, mean=1), b.normal(head_dim, mean=1)) if head_norms else None
        cache, q = (
            b.put(np.zeros((PAGES * PAGE_SIZE, dims.kv_slot_bytes), np.uint8)),
            b.poison(len(new), 4 * head_dim),
        )
        angles = b.normal(256, head_dim // 2, 2)
        b.ops.project_qkv(
            b.normal(len(new), 256), b.normal(256, mean=1), qkv, norms, angles, rows, cache, q
        )
        entries = b.get(cache).reshape(cache.shape)
        assert not np.delete(entries, new, axis=0).any()
        return b.get(q), unpack_entries(entries[new], dims).reshape(-1, head_dim)

    (q, kv), (expected_q, expected_kv) = both(case, dims, 128)
    assert error(q, expected_q) < 2e-3
    assert error(kv, expected_kv) < (2e-3 if kv_type == "f16" else 1e-2)

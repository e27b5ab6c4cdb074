"""A pooled cache holds what the formula gives for the committed text, however that text arrived."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cpu.kv_cache import unpack_values
from ntx_gds.backend.ops.core import Dims, kv_entry_bytes
from ntx_gds.backend.ops.pooling import PoolDims, PoolWeights, SharedKVDims
from ntx_gds.backend.ops.sparse import Entries
from ntx_gds.backend.staging import Staging
from ntx_gds.kvcache.layout import KVLayout
from ntx_gds.kvcache.pages import CachedSequence, PagePool
from ntx_gds.kvcache.storage import ResidentKV
from ntx_gds.kvcache.tree_commit import commit_copies
from ntx_gds.models.blocks.base import ForwardContext
from ntx_gds.models.blocks.pooling import Pooling
from ntx_gds.models.rope import Rope
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.batch_metadata import upload_metadata
from tests.kernels.bench import gpu_only
from tests.support.attention_batches import (
    BATCHES,
    KV_SLOTS,
    TREE,
    get_cache,
    put_cache,
    upload_batch,
)
from tests.support.backends import max_relative_error

PAGES = 64
EPS = 1e-2
ROPE = Rope(inv_freq=0.5 ** np.arange(8), freq_base=256.0)

# Each has its dimensions, whether it norms the values or else the entry, and its RoPE's pairing.
KINDS = {
    "mean": (PoolDims(32, 4), False, True),
    "gated": (PoolDims(64, 4, gated=True, always_f16=True), True, False),
    "overlapping": (PoolDims(160, 4, gated=True, overlap=True, rope_start=144), False, False),
    "long": (PoolDims(32, 32, gated=True, rope_start=16), False, False),
}


def model_dims(extras, kv_type, *, rope_neox=False):
    return Dims(32, 2, 1, 32, 0, 8, EPS, rope_neox, kv_type, extras=extras)


class PooledText:
    """Feeds one sequence random projections, and keeps those of its committed tokens."""

    def __init__(self, bench, dims, kv_type, *, norms_values):
        self.bench = bench
        self.dims = dims
        self.pooling = Pooling(dims, ROPE)
        specs = self.pooling.caches
        self.kv_type = specs[-1].stored_as(kv_type)
        layout = KVLayout({s: kv_entry_bytes(s.values, s.stored_as(kv_type)) for s in specs})
        self.pool = PagePool(PAGES, windows=layout.windows)
        self.sequence = CachedSequence()
        self.staging = Staging(bench.backend, bench.backend.alloc(1 << 16))
        self.pages = bench.put(np.full((PAGES, layout.page_bytes), 0xFF, np.uint8))
        options = {"pages": self.pages, "reserve": None, "indices": self.staging}
        self.kv = ResidentKV(bench.backend, bench.ops, None, layout, None, **options)
        self.text = np.empty((0, 2, dims.input_dim), np.float32)  # [token, value or gate, channel]

        # Models have position biases of any type.
        bias = bench.layer(
            Type.Q8_0 if dims.overlap else Type.F32, dims.ratio, dims.input_dim
        ).weight
        self.bias = bench.poison(dims.ratio, dims.input_dim)
        bench.ops.dequantize(bias, self.bias)
        if norms_values:
            self.weights = PoolWeights((bench.normal(dims.dim), bench.normal(dims.dim)), bias)
        else:
            self.weights = PoolWeights(position_bias=bias, norm=bench.normal(dims.dim, mean=1))

    def append(self, num_tokens):
        self.pool.slide_windows(self.sequence)
        batch = Batch()
        batch.append(self.pool, self.sequence, [0] * num_tokens)
        self.text = np.concatenate([self.text, self._run(batch)])

    def verify_tree(self, parents, leaf):
        """Runs the tree in two passes, and commits the path to `leaf`."""
        nodes = []
        for part in (parents[:7], parents[7:]):
            batch = Batch()
            batch.grow_tree(self.pool, self.sequence, [0] * len(part), part)
            nodes.extend(self._run(batch))
        path = [leaf]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        copies = commit_copies(self.kv.layout, self.sequence, path)
        if copies:
            self.kv.copy_entries(copies)
        self.pool.truncate(self.sequence, self.sequence.length + len(path))
        self.text = np.concatenate([self.text, np.array(nodes)[path]])

    def entries(self):
        place = self.kv.layout.places[self.pooling.caches[-1]]
        pages = self.bench.get(self.pages).reshape(self.pages.shape)
        packed = []
        for position in range(self.dims.ratio - 1, len(self.text), self.dims.ratio):
            page, entry = place.entry_of(self.sequence.kv_slot(position))
            packed.append(place.part_of(pages[page]).reshape(-1, place.entry_bytes)[entry])
        return unpack_values(np.array(packed), self.dims.dim, self.kv_type)

    def expected_entries(self, *, rope_neox):
        dims = self.dims
        text = self.text[: len(self.text) // dims.ratio * dims.ratio].astype(np.float64)
        values, gates = text.reshape(-1, dims.ratio, 2, dims.input_dim).transpose(2, 0, 1, 3)
        gates = dims.gated * (gates + self.bench.get(self.bias))
        if self.weights.value_norm:
            weight, bias = map(self.bench.get, self.weights.value_norm)
            values = (values - values.mean(-1, keepdims=True)) / values.std(-1, keepdims=True)
            values = values * weight + bias
        shares = np.exp(gates)
        totals, sums = (shares * values).sum(1), shares.sum(1)
        if dims.overlap:
            totals[1:, dims.dim :] += totals[:-1, : dims.dim]
            sums[1:, dims.dim :] += sums[:-1, : dims.dim]
        entries = (totals / sums)[:, -dims.dim :]
        if self.weights.norm:
            entries /= np.sqrt(np.square(entries).mean(-1, keepdims=True) + EPS)
            entries *= self.bench.get(self.weights.norm)

        pairs = np.arange(len(ROPE.inv_freq))
        first = dims.rope_start + (pairs if rope_neox else 2 * pairs)
        second = first + (len(pairs) if rope_neox else 1)
        turns = np.exp(1j * np.outer(np.arange(len(entries)) * dims.ratio, ROPE.inv_freq))
        rotated = (entries[:, first] + 1j * entries[:, second]) * turns
        entries[:, first] = rotated.real
        entries[:, second] = rotated.imag
        return entries

    def _run(self, batch):
        bench = self.bench
        ropes = self.pooling.ropes
        windows = self.kv.layout.windows
        (rows,) = upload_metadata(
            batch, self.staging, bench.ops, 512, PAGES, len(TREE), ropes, windows
        )
        unused = dict.fromkeys(ForwardContext._fields)
        ctx = ForwardContext(**unused | {"ops": bench.ops, "ropes": ropes, "caches": self.kv})
        inputs = bench.rng.normal(size=(rows.size, 2, self.dims.input_dim)).astype(np.float32)
        values = bench.put(inputs[:, 0].copy())
        gates = bench.put(inputs[:, 1].copy()) if self.dims.gated else None
        with self.pooling.use(ctx) as cache:
            self.pooling.run(ctx, rows, cache, values, gates, self.weights)
        return inputs


def check_pooling(both, dims, kv_type, *, norms_values=False, rope_neox=False):
    def case(bench):
        text = PooledText(bench, dims, kv_type, norms_values=norms_values)
        for num_tokens in (2, 1, 1, dims.ratio + 23, 1, 1, 1, 1):
            text.append(num_tokens)
        # Several branches of each tree complete the same pool. A chain is committed in place.
        text.append((-2 - len(text.text)) % dims.ratio + dims.ratio)
        for leaf in (44, 33, 9, 40):
            text.verify_tree(TREE, leaf)
        text.verify_tree(list(range(-1, 9)), leaf=8)
        text.append(dims.ratio)
        return max_relative_error(text.entries(), text.expected_entries(rope_neox=rope_neox))

    errors = both(case, model_dims((dims,), kv_type, rope_neox=rope_neox), 512)
    assert max(errors) < (2e-3 if kv_type == "f16" or dims.always_f16 else 1e-2)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("kind", KINDS)
def test_entries_follow_the_committed_text(both, kind, kv_type):
    dims, norms_values, rope_neox = KINDS[kind]
    check_pooling(both, dims, kv_type, norms_values=norms_values, rope_neox=rope_neox)


def check_shared_kv(both, heads, kv_type, num_heads):
    def case(bench):
        rows, _, new_slots = upload_batch(bench, BATCHES["mixed-with-tree"])
        entry_bytes = kv_entry_bytes(heads.head_dim, kv_type)
        pages = put_cache(bench, np.full((KV_SLOTS, entry_bytes), 0xFF, np.uint8))
        q = bench.normal(rows.size, num_heads * heads.head_dim, std=0.2)
        kv = bench.normal(rows.size, heads.head_dim, std=0.2)
        angles = bench.normal(rows.size, heads.rope_dim // 2, 2)
        cache = Entries(pages, 0, heads.head_dim, kv_type)
        bench.ops.store_shared_kv(q, kv, bench.normal(heads.head_dim), angles, rows, cache)
        stored = get_cache(bench, pages)[new_slots]
        return bench.get(q), unpack_values(stored, heads.head_dim, kv_type)

    for actual, expected in zip(*both(case, model_dims((heads,), kv_type), 512), strict=True):
        assert max_relative_error(actual, expected) < (1e-3 if kv_type == "f16" else 1e-2)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_shared_kv_heads(both, kv_type):
    check_shared_kv(both, SharedKVDims(160, 24), kv_type, num_heads=2)


@gpu_only
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_real_sizes(both, kv_type):
    overlapping = PoolDims(512, 4, gated=True, overlap=True, rope_start=496)
    check_pooling(both, overlapping, kv_type)
    check_pooling(both, replace(overlapping, ratio=128, overlap=False), kv_type)
    check_shared_kv(both, SharedKVDims(512, 64), kv_type, num_heads=64)

"""The kernels of the n-gram embedding equal NumPy's ops."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf.quants import quantize

from ntx_gds.backend.ops.core import Dims
from ntx_gds.backend.ops.ngram import NgramDims, NgramNorms
from ntx_gds.backend.ops.states import StateBuffers
from ntx_gds.backend.staging import Staging
from ntx_gds.kvcache.pages import CachedSequence, PagePool
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.batch_metadata import upload_metadata
from tests.kernels.bench import gpu_only, type_name
from tests.kernels.catalogue import FLASH_NEXT_NGRAM
from tests.support.backends import max_relative_error

DIMS = Dims(
    n_embd=96, n_head=2, n_head_kv=1, head_dim=32, n_ff=0, vocab_size=8, eps=1e-2, rope_neox=True
)
SMALL = NgramDims(n_embd=96, n_streams=4, embedding_dim=64, conv_kernel=4, dilation=3)
PAGES = 32
NODES = 40
# It is deeper than the convolution's reach, and wider than a word of its masks.
TREE = [-1, *(max(node - 1 - node % 3, -1) for node in range(1, NODES))]


def gate(bench, ngram):
    x = bench.put(bench.rng.normal(size=(3, ngram.channels)) * [[0.1], [1], [1e4]])
    keys = bench.normal(3, ngram.channels)
    values = bench.normal(3, ngram.n_embd, std=0.2)
    norms = NgramNorms(*(bench.normal(ngram.channels, mean=1) for _ in range(3)))
    bench.ops.add_gated_values(ngram, keys, values, norms, x)
    return np.concatenate([bench.get(x), bench.get(keys)])


def convolve(bench, ngram, chunk_rows, weight_type):
    """Runs prompts, tokens and a tree that grows in two passes. Then it keeps the tree's path."""
    taps = bench.rng.normal(size=(ngram.channels, ngram.conv_kernel)).astype(np.float32)
    weight = bench.put(quantize(taps, weight_type).view(np.uint8), weight_type, taps.shape)
    state = StateBuffers(bench.poison(3, ngram.state_floats), bench.poison(NODES, ngram.channels))
    pool = PagePool(PAGES, slots=3, records=NODES)
    pool.free_state_slots.sort()
    sequences = [CachedSequence() for _ in range(3)]
    staging = Staging(bench.backend, bench.backend.alloc(1 << 16))
    outputs = []

    def run(lengths, parents=()):
        batch = Batch()
        for sequence, length in zip(sequences, lengths, strict=True):
            if length:
                batch.append(pool, sequence, [0] * length)
            if parents and sequence is sequences[1]:
                batch.grow_tree(pool, sequence, [0] * len(parents), parents)
        inputs = bench.normal(len(batch.tokens), ngram.channels)
        x = bench.normal(len(batch.tokens), ngram.channels)
        for rows in upload_metadata(batch, staging, bench.ops, chunk_rows, PAGES):
            bench.ops.add_dilated_conv(ngram, rows.of(inputs), weight, rows, state, rows.of(x))
        outputs.append(bench.get(x))

    run([1, 4, 14])
    run([11, 1, 2], TREE[:7])
    run([1, 0, 0], TREE[7:])
    path = [node for node in range(NODES) if sequences[1].ancestor_masks[-1] >> node & 1]
    for kept in (path[:2], path[2:]):
        bench.ops.commit_ngram(ngram, state, sequences[1].state_slot, bench.put(np.array(kept)))
        outputs.append(bench.get(state.states).reshape(3, -1, ngram.channels)[:, -3])
    pool.truncate(sequences[1], sequences[1].length + len(path))
    run([1, 3, 1])
    return np.concatenate([*outputs, bench.get(state.states).reshape(-1, ngram.channels)])


@pytest.mark.parametrize("n_embd", [96, 4128])
def test_the_gate_equals_numpy(both, n_embd):
    ngram = SMALL._replace(n_embd=n_embd)
    assert max_relative_error(*both(lambda bench: gate(bench, ngram), DIMS, 8)) < 1e-4


@pytest.mark.parametrize(
    ("chunk_rows", "weight_type"),
    [(64, Type.F32), (5, Type.F16), (13, Type.BF16)],
    ids=lambda value: type_name(value) if isinstance(value, Type) else None,
)
def test_the_convolution_equals_numpy(both, chunk_rows, weight_type):
    results = both(lambda bench: convolve(bench, SMALL, chunk_rows, weight_type), DIMS, 64)
    assert max_relative_error(*results) < 1e-5


@gpu_only
def test_the_real_sizes_equal_numpy(both):
    def case(bench):
        ngram = FLASH_NEXT_NGRAM
        return np.concatenate([gate(bench, ngram), convolve(bench, ngram, 64, Type.F16)])

    assert max_relative_error(*both(case, replace(DIMS, n_embd=2560), 64)) < 1e-4

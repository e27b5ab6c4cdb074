from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch import delta_net as delta_shapes
from ntx_gds.backend.cuda.ops import delta_net as delta
from ntx_gds.backend.cuda.ops.all_ops import workspace
from ntx_gds.backend.ops.core import Dims
from ntx_gds.backend.ops.delta_net import DeltaNetDims, DeltaNetWeights, RecurrentState
from ntx_gds.backend.staging import Staging
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.pages import CachedSequence, PagePool
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.batch_metadata import upload_metadata
from tests.kernels.conftest import Bench
from tests.support.backends import GPU, error, make_backend
from tests.support.cards import CARDS

DIMS = Dims(
    n_embd=256, heads=8, kv_heads=1, head_dim=32, n_ff=32, vocab_size=300, eps=1e-6, rope_neox=True
)
SMALL, QWEN_35B, QWEN_397B = (
    DeltaNetDims(2, 6, 32, 32, 3),
    DeltaNetDims(16, 32, 128, 128, 4),
    DeltaNetDims(16, 64, 128, 128, 4),
)
NODES, PAGES = 64, 256
EXACT = (Type.F16,) * 4  # with inputs that are powers of two, the projections round nothing
TOLERANCE = 1e-4
TREE = [
    max(node - int(back), -1)
    for node, back in enumerate(np.random.default_rng(1).integers(1, 5, 41))
]
# The tokens that each sequence has already, then passes. A pass gives sequences a count of tokens or a tree's parents.
# In place of a pass, a pair commits a sequence's path to a node.
STORIES = {
    "first-tokens": ([0], [[(0, 1)], [(0, 1)], [(0, 2)]]),
    "decodes": ([9, 0, 1, 30], [[(0, 1), (1, 1), (2, 1), (3, 1)], [(3, 1)]]),
    "prompt": ([0], [[(0, 70)], [(0, 1)]]),
    "crowd": ([2] * 35, [[*((number, 1) for number in range(34)), (34, delta.MIN_CHUNKED_ROWS)]]),
    "mixed": ([5, 0, 7, 3], [[(0, 3), (1, 50), (2, 55), (3, 20)]]),
    "runs-then-trees": (
        [4, 0],
        [[(0, 2), (0, TREE[:9]), (1, 49), (1, TREE)], (0, 0), (1, 40), [(0, 1), (1, 1)]],
    ),
    "growing-tree": (
        [6],
        [[(0, TREE[:1])], [(0, TREE[1:30])], [(0, TREE[30:31])], [(0, TREE[31:])], (0, 39)],
    ),
    "tree-from-nothing": ([0], [[(0, TREE[:5])], [(0, TREE[5:8])], (0, 7), [(0, 1)]]),
}


def compiled(limits):
    for dims, n_embd, formats in (
        (QWEN_35B, 2048, (Type.F32,)),
        (QWEN_397B, 4096, (Type.Q8_0, Type.IQ2_S)),
    ):
        yield from (
            delta_shapes.recur_alone(limits, dims, formats, n_embd),
            delta_shapes.carry(limits, dims),
        )
    for shape in (
        delta_shapes.inputs,
        delta_shapes.recur,
        delta_shapes.solve,
        delta_shapes.finish,
        delta_shapes.commit,
    ):
        yield shape(QWEN_35B)


def make_net(b, sizes, n_embd, loudness, kinds=EXACT):
    taps = b.rng.normal(0, 0.5, (sizes.channels, sizes.conv_kernel))
    taps[-sizes.heads * sizes.value_size :] *= loudness
    return DeltaNetWeights(
        qkv=b.layer(kinds[0], sizes.channels, n_embd, extras=True),
        conv1d=b.put(taps),
        beta=b.layer(kinds[1], sizes.heads, n_embd, extras=True),
        alpha=b.layer(kinds[2], sizes.heads, n_embd, extras=True),
        dt_bias=b.normal(sizes.heads),
        a=b.put(
            -np.geomspace(1e-3, 20, sizes.heads)
        ),  # from remembering a whole prompt to forgetting at once
        norm=b.normal(sizes.value_size, mean=1, std=0.2),
        gate=b.layer(kinds[3], sizes.heads * sizes.value_size, n_embd),
    )


def play(
    b, sizes, story, *, n_embd=DIMS.n_embd, chunk_rows=2048, loudness=1.0, kinds=EXACT, bad_row=None
):
    """Every row's results, the states and the records."""
    (lengths, steps), results = story, []
    slots = len(lengths) + 1
    pool, sequences = PagePool(PAGES, slots, NODES), [CachedSequence() for _ in lengths]
    net, norm = make_net(b, sizes, n_embd, loudness, kinds), b.put(b.rng.choice([0.5, 1.0], n_embd))
    states = b.rng.normal(size=(slots, sizes.state_floats))
    pool.free_slots.sort()  # so that slots and sequences differ in number
    for sequence, length in zip(sequences, lengths, strict=True):
        Batch().append(pool, sequence, [0] * length)
        if not length:
            pool.resize(sequence, 1)
            states[sequence.state_slot] = np.nan
    memory = RecurrentState(sizes, b.put(states), b.normal(NODES, sizes.record_floats))
    for step in steps:
        if isinstance(step, tuple):
            sequence = sequences[step[0]]
            path = [node for node in range(NODES) if sequence.ancestor_masks[step[1]] >> node & 1]
            b.ops.commit_delta(
                memory, sequence.state_slot, b.put(sequence.first_record + np.array(path))
            )
            pool.truncate(sequence, sequence.length + len(path))
            continue
        batch = Batch()
        for number, new in step:
            if isinstance(new, int):
                batch.append(pool, sequences[number], [0] * new)
            else:
                batch.grow_tree(pool, sequences[number], [0] * len(new), new)
        x = b.rng.choice(
            [-1.0, 1.0, 2.0], (len(batch.tokens), n_embd)
        )  # they have a mean, so keys overlap
        if bad_row is not None:
            x[bad_row] = np.nan
        x, out = b.put(x), b.poison(len(x), sizes.heads * sizes.value_size)
        for rows in upload_metadata(
            batch, Staging(b.backend, b.backend.alloc(1 << 17)), b.ops, chunk_rows, PAGES
        ):
            b.ops.delta_net(rows.of(x), norm, net, rows, memory, rows.of(out))
        results.append(b.get(out))
    return np.concatenate(results), b.get(memory.states), b.get(memory.records)


def worst(actual, expected):
    return np.max([error(*pair) for pair in zip(actual, expected, strict=True)])


def compare(both, sizes, story, rows=128, **options):
    dims = replace(DIMS, n_embd=options.get("n_embd", DIMS.n_embd), extras=(sizes,))
    return worst(*both(lambda b: play(b, sizes, story, **options), dims, rows))


@pytest.mark.parametrize("name", STORIES)
def test_stories(both, name):
    assert compare(both, SMALL, STORIES[name]) < TOLERANCE


@pytest.mark.parametrize("chunk_rows", [20, 99])
def test_chunks_may_cut_runs_and_trees(both, chunk_rows):
    assert compare(both, SMALL, STORIES["runs-then-trees"], chunk_rows=chunk_rows) < TOLERANCE


@pytest.mark.parametrize(
    "sizes", [DeltaNetDims(1, 2, 128, 128, 4), DeltaNetDims(1, 5, 96, 64, 2)], ids=str
)
def test_head_shapes(both, sizes):
    assert compare(both, sizes, ([3], [[(0, 50), (0, TREE[:6])], (0, 5), [(0, 1)]])) < TOLERANCE


def test_mixed_types(both):
    kinds = Type.Q8_0, Type.F32, Type.IQ2_S, Type.Q4_K
    assert compare(both, SMALL, ([3], [[(0, 5)], [(0, 1)]]), kinds=kinds) < 5e-3


@pytest.mark.parametrize("loudness", [1e-3, 1.0, 1e7])
def test_the_two_forms_agree_almost_as_floats(kernels, monkeypatch, loudness):
    def results(least):
        monkeypatch.setattr(delta, "MIN_CHUNKED_ROWS", least)
        with kernels.scope():
            bench = Bench(kernels, replace(DIMS, extras=(SMALL,)), 128)
            return play(bench, SMALL, ([0, 4, 2], [[(0, 37), (1, 3), (2, 30)]]), loudness=loudness)

    assert 0 < worst(results(2), results(1000)) < 2e-5


def test_a_nan_stays_in_its_sequence(both):
    story = [0, 4], [[(0, 50), (1, 50)]]
    actual, expected = both(
        lambda b: play(b, SMALL, story, bad_row=45)[0], replace(DIMS, extras=(SMALL,)), 128
    )
    assert np.isnan(actual[45:50]).all() and error(actual[50:], expected[50:]) < TOLERANCE


@pytest.mark.parametrize("kind", [GPU])
@pytest.mark.parametrize(
    ("sizes", "n_embd"), [(QWEN_35B, 2048), (QWEN_397B, 4096)], ids=["35B", "397B"]
)
def test_real_sizes(kind, sizes, n_embd):
    story = [0, 9], [[(0, 700), (1, 5), (1, TREE)], (1, 40), [(0, 1), (1, 1)], [(0, 1)], [(1, 100)]]
    results = []
    for name in kind, "cpu":
        with make_backend(name) as backend:
            bench = Bench(backend, replace(DIMS, n_embd=n_embd, extras=(sizes,)), 1024)
            results.append(play(bench, sizes, story, n_embd=n_embd))
    assert worst(*results) < 10 * TOLERANCE  # the sums are much longer


@pytest.mark.parametrize("change", [{"key_size": 48}, {"value_size": 256}, {"taps": 1}], ids=str)
def test_other_sizes_are_refused(change):
    with pytest.raises(NtxError, match="DeltaNet.*--backend cpu"):
        workspace(CARDS[86], replace(DIMS, extras=(SMALL._replace(**change),)), 1)

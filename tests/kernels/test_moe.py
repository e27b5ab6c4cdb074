from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch import core as shapes
from ntx_gds.backend.cuda.launch import moe as expert_shapes
from ntx_gds.backend.cuda.ops.all_ops import workspace
from ntx_gds.backend.ops.core import Dims, Linear
from ntx_gds.backend.ops.moe import (
    HOST_SLOT,
    LOCATION_WORDS,
    OFFSETS,
    SLOT,
    CacheState,
    ExpertTable,
    ExpertWeights,
    MoeDims,
    Router,
    RouterConfig,
    Routing,
)
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.sizes import round_up
from tests.kernels.conftest import Bench
from tests.support.backends import error
from tests.support.cards import CARDS
from tools.synthetic.blocks import random_blocks

DIMS = Dims(
    n_embd=256, heads=2, kv_heads=2, head_dim=64, n_ff=0, vocab_size=300, eps=1e-5, rope_neox=False
)
MIX = Type.Q4_K, Type.Q6_K, Type.Q5_0


def compiled(limits):
    gate, down = Tensor(0, (768, 2048), Type.Q4_K), Tensor(0, (2048, 768), Type.Q6_K)
    yield from expert_shapes.matvecs(limits, gate, Type.Q4_K, down, True)
    yield from expert_shapes.matmuls(limits, gate, Type.IQ2_S, down, 64)
    yield from (
        expert_shapes.route(384),
        expert_shapes.add_picks(8),
        shapes.to_halves(2880, False, True, True),
    )
    yield from (expert_shapes.GROUP, expert_shapes.LEASE, expert_shapes.FETCH, expert_shapes.ASSIGN)


def dims_of(total, used, size=96, n_embd=256):
    return replace(DIMS, n_embd=n_embd, extras=(MoeDims(total, used, size, 64),))


def integers(b, tensor):
    return b.get(tensor).view(np.int32).reshape(tensor.shape)


def make_stack(b, dims, kinds=MIX, slots=None, biased=False):
    """Slots are shuffled, and matrices start anywhere. With `slots`, only the first experts have one."""
    (total, _, size, _), n_embd = dims.extras[0], dims.n_embd
    sizes = (size, n_embd), (size, n_embd), (n_embd, size)
    weights = [Tensor(0, shape, kind) for shape, kind in zip(sizes, kinds, strict=True)]
    starts = np.cumsum([0, *(round_up(weight.nbytes, 4096) + 4096 for weight in weights)])
    homes, places = (
        np.zeros((total, starts[-1]), np.uint8),
        np.zeros((total, LOCATION_WORDS), np.int32),
    )
    places[:, HOST_SLOT], places[:, OFFSETS:] = (
        b.rng.permutation(total),
        starts[:3] + 16 * b.rng.integers(250, size=(total, 3)),
    )
    for place in places:
        for weight, at in zip(weights, place[OFFSETS:], strict=True):
            blocks = random_blocks(
                weight.type, *weight.shape, b.rng, (4 if biased else 1) * weight.shape[1] ** -0.5
            )
            homes[place[HOST_SLOT], at : at + weight.nbytes] = blocks.ravel()
    holders = b.rng.permutation(slots or total)
    places[:, SLOT] = -1
    places[holders, SLOT] = np.arange(len(holders))
    shelf = ExpertTable(b.put(places), b.put(homes[places[holders, HOST_SLOT]]), b.put(homes))
    scales = b.normal(total, mean=1, std=0.1), None, b.normal(1, mean=1, std=0.1)
    parts = (
        Linear(weight, b.normal(total, weight.shape[0]), scale) if biased else Linear(weight)
        for weight, scale in zip(weights, scales, strict=True)
    )
    return ExpertWeights(*parts, shelf, biased), holders


def make_routing(b, dims, rows, std=1.0):
    total, used, _, _ = dims.extras[0]
    picks = np.argsort(b.rng.normal(size=(rows, total)) + np.sin(np.arange(total)))[:, :used]
    return Routing(
        b.normal(rows, dims.n_embd, std=std), b.put(picks), b.normal(rows, used), b.normal(rows)
    )


def add_all(b, routing, stack, x, cuts=()):
    (rows, used), total = routing.topk_ids.shape, stack.table.locations.shape[0]
    if rows == 1:
        results = b.poison(used, x.shape[1])
        for ranks in (
            filter(None, ([*range(used)][1::2], [*range(used)][::2])) if cuts else [range(used)]
        ):
            b.ops.run_experts(routing, stack, ranks, results)
        b.ops.combine(routing, results, x)
    for first, stop in zip([0, *cuts], [*cuts, total], strict=True) if rows > 1 else ():
        picks = np.isin(integers(b, routing.topk_ids), range(first, stop)).sum()
        b.ops.add_experts(routing, stack, range(first, stop), max(int(picks), 1), x)
    return b.get(x)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    ("total", "rule"),
    [
        (6, RouterConfig(2)),
        (130, RouterConfig(8, normalise=False, scale=1.5)),
        (384, RouterConfig(8, sigmoid=True, scale=2.5)),
        (12, RouterConfig(3, sigmoid=True, n_group=4, topk_group=2)),
    ],
)
def test_route(both, rows, total, rule):
    def case(b):
        favour = b.normal(total, std=0.2) if rule.sigmoid else None
        layers = b.layer(Type.F32, total, 256, extras=True), favour, b.layer(Type.F32, 1, 256)
        out = Routing(
            b.poison(rows, 256),
            b.put(np.full((rows, rule.top_k), -1)),
            b.poison(rows, rule.top_k),
            b.poison(rows),
        )
        b.ops.route(b.normal(rows, 256, std=30), Router(b.normal(256, mean=1), *layers, rule), out)
        picks = integers(b, out.topk_ids)
        weights = np.take_along_axis(b.get(out.topk_weights), picks.argsort(), 1)
        return np.sort(picks), weights, b.get(out.normed), b.get(out.shared_gates)

    (picks, *values), (expected_picks, *expected) = both(case, dims_of(total, rule.top_k), 8)
    assert np.array_equal(picks, expected_picks)
    assert max(map(error, values, expected)) < 3e-3


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_ties_and_damage_still_give_distinct_picks(kernels, value):
    with kernels.scope():
        b = Bench(kernels, dims_of(130, 8), 8)
        out = Routing(b.poison(1, 256), b.put(np.full((1, 8), -1)), b.poison(1, 8), b.poison(1))
        router = Router(
            b.normal(256), Linear(b.put(np.full((130, 256), value))), None, None, RouterConfig(8)
        )
        b.ops.route(b.normal(1, 256), router, out)
        assert integers(b, out.topk_ids).tolist() == [list(range(8))]


@pytest.mark.parametrize("rows", [1, 2, 37])
@pytest.mark.parametrize("biased", [False, True])
def test_experts_give_the_same_bits_in_any_waves(both, rows, biased):
    dims = dims_of(7, 3)

    def case(b):
        (stack, _), routing = make_stack(b, dims, biased=biased), make_routing(b, dims, rows)
        x = b.rng.normal(size=(rows, 256))
        whole = add_all(b, routing, stack, b.put(x))
        assert np.array_equal(whole, add_all(b, routing, stack, b.put(x), cuts=(1, 5)))
        return whole

    assert error(*both(case, dims, 64)) < 3e-3


def test_more_picks_than_the_workspace_holds_and_large_activations(both, monkeypatch):
    monkeypatch.setattr("ntx_gds.backend.cuda.ops.moe._RESULT_BYTES", 1)
    dims = dims_of(3, 2)

    def case(b):
        return add_all(
            b, make_routing(b, dims, 70, std=1e5), make_stack(b, dims)[0], b.normal(70, 256)
        )

    assert error(*both(case, dims, 70)) < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["gpu"], indirect=True)
@pytest.mark.parametrize("rows", [1, 16, 700])
@pytest.mark.parametrize(
    ("n_embd", "size", "kinds"),
    [(2048, 768, (Type.Q4_K, Type.Q4_K, Type.Q6_K)), (2880, 2880, (Type.MXFP4,) * 3)],
)
def test_real_sizes(both, rows, n_embd, size, kinds):
    dims = dims_of(5, 4, size, n_embd)

    def case(b):
        return add_all(
            b, make_routing(b, dims, rows), make_stack(b, dims, kinds)[0], b.normal(rows, n_embd)
        )

    assert error(*both(case, dims, rows)) < 3e-3


@pytest.mark.parametrize("rows", [1, 3])
def test_lease(both, rows):
    dims = dims_of(40, 3, size=32)

    def case(b):
        stack, holders = make_stack(b, dims, slots=11)
        books = CacheState(
            stack.table.locations, b.normal(40), b.put(holders), b.put(np.array([300, 0, 0]))
        )
        results = []
        for _ in range(4):
            routing = make_routing(b, dims, rows)
            b.ops.cache_admit(routing.topk_ids, 0, stack, books)
            results.append(add_all(b, routing, stack, b.normal(rows, 256)))
        indices = (
            integers(b, books.locations)[:, SLOT],
            integers(b, books.slot_to_expert),
            integers(b, books.counters),
        )
        return np.concatenate(results), b.get(books.scores), np.concatenate(indices)

    (results, scores, indices), (expected, expected_scores, expected_indices) = both(case, dims, 8)
    assert np.array_equal(indices, expected_indices) and indices[-1] > 4
    assert error(results, expected) < 3e-3 and error(scores, expected_scores) < 1e-5


@pytest.mark.parametrize(
    ("sizes", "named"), [((2000, 8), "number of experts is 2000"), ((8, 2, 48), "expert is 48")]
)
def test_sizes_past_the_kernels_are_refused(sizes, named):
    with pytest.raises(NtxError, match=f"{named}.*--backend cpu"):
        workspace(CARDS[86], dims_of(*sizes), 8)


def test_assign(both):
    def case(b):
        places = b.put(b.rng.integers(99, size=(200, LOCATION_WORDS)))
        b.ops.assign(places, {expert: 1000 + expert for expert in range(1, 200, 3)})
        return integers(b, places)

    assert np.array_equal(*both(case, dims_of(4, 2), 1))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("valve", "extras"), [(False, False), (True, False), (True, True)])
def test_add_shared(both, rows, valve, extras):
    def case(b):
        layers = (
            b.layer(Type.Q4_K, 64, 256),
            b.layer(Type.Q8_0, 64, 256),
            b.layer(Type.Q5_0, 256, 64, extras),
        )
        b.ops.add_shared(
            b.normal(rows, 256),
            *layers,
            b.normal(rows) if valve else None,
            x := b.normal(rows, 256),
        )
        return b.get(x)

    assert error(*both(case, dims_of(4, 2), 16)) < 3e-3

"""Grouped-query attention equals NumPy's in all its forms, on shuffled pages."""

from dataclasses import replace

import numpy as np
import pytest

from ntx_gds.backend.cuda.launch.attention import attention_kernels, attention_tile_rows
from ntx_gds.backend.cuda.launch.base import Limits
from ntx_gds.backend.ops.gqa import GqaDims, Temperature
from ntx_gds.sizes import KIB
from tests.kernels.bench import gpu_only
from tests.kernels.catalogue import GQA_LAYERS
from tests.support.attention_batches import (
    BATCHES,
    cache_with,
    dims_with,
    put_cache,
    random_picks,
    upload_batch,
)
from tests.support.backends import max_relative_error

PLAIN = GqaDims(n_head=8, n_head_kv=2, head_dim=128)
NARROW = replace(PLAIN, head_dim=64)
WIDE = GqaDims(n_head=8, n_head_kv=1, head_dim=512)
# Each node's parent is one or two nodes before it.
STEPS_BACK = np.random.default_rng(2).choice([1, 1, 1, 2], 90)
DEEP_TREE = np.maximum(np.arange(90) - STEPS_BACK, -1).tolist()
CASES = BATCHES | {"deep-tree": [(40, DEEP_TREE)], "chain": [(700, [-1, 0, 1])]}
MAX_ERROR = 5e-3


def slots_in_window(cached_slots, sequences, window):
    """Returns the KV slots of each sequence's last `window` cached tokens."""
    slots = []
    start = 0
    for num_cached, _ in sequences:
        slots += cached_slots[start : start + num_cached][-window:]
        start += num_cached
    return slots


def attention_error(both, gqa, sequences, kv_type="f16", *, sink=None, max_picks=0, beside=()):
    """Returns the worst head's error. It also checks that attention works in place.

    The KV slots that no window reaches are NaN.

    Args:
        sink: The mean of the heads' sinks, if they have any.
        beside: The model's other kinds of layer.
    """
    dims = dims_with(gqa, *beside, kv_type=kv_type)
    is_plain = sink is None and not (gqa.gated or gqa.temperature)
    score_std = 3 if is_plain else 1.5

    def case(bench):
        rows, cached_slots, new_slots = upload_batch(bench, sequences)
        if gqa.window:
            cached_slots = slots_in_window(cached_slots, sequences, gqa.window)
        slots = cached_slots + new_slots
        kv = bench.rng.normal(size=(len(slots), 2, gqa.n_head_kv, gqa.head_dim))
        cache = put_cache(bench, cache_with(kv, slots, dims))
        q = bench.normal(rows.size, gqa.q_dim, std=score_std / gqa.score_scale / gqa.head_dim**0.5)
        gates = bench.put(bench.rng.random(q.shape)) if gqa.gated else None
        sinks = None if sink is None else bench.normal(gqa.n_head, mean=sink, std=2)
        picks = random_picks(bench, rows, max_picks) if max_picks else None

        separate = bench.poison(*q.shape)
        for out in (separate, q):
            bench.ops.attention(gqa, q, rows, cache, out, gates=gates, sinks=sinks, picks=picks)
        assert np.array_equal(bench.get(separate), bench.get(q))
        return bench.get(separate).reshape(-1, gqa.head_dim)

    return max_relative_error(*both(case, dims, 128))


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_batches(both, name, kv_type):
    assert attention_error(both, PLAIN, BATCHES[name], kv_type) < MAX_ERROR


@pytest.mark.parametrize("heads", [(9, 3, 64), (2, 2, 80), (7, 1, 96), (2, 1, 256), (20, 1, 32)])
def test_head_shapes(both, heads):
    for name in ("long-decode", "mixed-with-tree"):
        assert attention_error(both, GqaDims(*heads), BATCHES[name]) < MAX_ERROR, name


@pytest.mark.parametrize(
    ("window", "kv_type"), [(0, "f16"), (1, "f16"), (20, "q8_0"), (128, "f16"), (400, "q8_0")]
)
def test_sinks_and_windows(both, window, kv_type):
    """A window of 20 ends inside the deep tree, and one of 400 is split among blocks."""
    gqa = replace(NARROW, window=window)
    for name, sequences in CASES.items():
        assert attention_error(both, gqa, sequences, kv_type, sink=4) < MAX_ERROR, name


@pytest.mark.parametrize("sink", [-200, 29])
def test_a_sink_far_from_the_scores(both, sink):
    assert attention_error(both, NARROW, CASES["long-decode"], sink=sink) < MAX_ERROR


@pytest.mark.parametrize(("head_dim", "kv_type"), [(256, "f16"), (64, "q8_0")])
def test_gates(both, head_dim, kv_type):
    gqa = replace(PLAIN, head_dim=head_dim, gated=True)
    for name in ("first-token", "long-decode", "late-prompt", "mixed-with-tree"):
        assert attention_error(both, gqa, CASES[name], kv_type) < MAX_ERROR, name


@pytest.mark.parametrize(("head_dim", "kv_type"), [(64, "f16"), (256, "f16"), (320, "q8_0")])
def test_all_options_together(both, head_dim, kv_type):
    temperature = Temperature(scale=0.2, period=16)
    gqa = GqaDims(3, 1, head_dim, scale=0.3, window=170, temperature=temperature, gated=True)
    for name in ("several-decodes", "late-prompt", "deep-tree"):
        assert attention_error(both, gqa, CASES[name], kv_type, sink=4) < MAX_ERROR, name


def test_wide_heads_beside_narrow_ones(both):
    """The narrow heads make the tiles so long that several blocks share one in the wide layer."""
    narrow = GqaDims(n_head=8, n_head_kv=4, head_dim=64, window=40)
    for name in ("long-decode", "late-prompt", "mixed-with-tree"):
        assert attention_error(both, WIDE, CASES[name], beside=[narrow]) < MAX_ERROR, name
        assert attention_error(both, narrow, CASES[name], beside=[WIDE]) < MAX_ERROR, name


@pytest.mark.parametrize(
    ("gqa", "kv_type", "max_picks"),
    [
        (GqaDims(12, 1, 256, gated=True), "f16", 163),
        (GqaDims(20, 1, 32), "q8_0", 300),
        (GqaDims(4, 2, 80), "f16", 7),
    ],
)
def test_picked_keys(both, gqa, kv_type, max_picks):
    for sequences in ([(0, 1)], [(1100, 1)], [(700, [-1, 0, 0, 2])], [(3, 4), (170, 2)]):
        error = attention_error(both, gqa, sequences, kv_type, max_picks=max_picks)
        assert error < MAX_ERROR, sequences


def test_tiles_suit_every_kind_of_layer():
    gemma4 = (GQA_LAYERS["gemma4-window"], GQA_LAYERS["gemma4-full"])
    tile_rows = [attention_tile_rows(gemma4, longest) for longest in (1, 2, 4, 16, 2048)]
    assert tile_rows == [2, 2, 8, 16, 64]


@pytest.mark.parametrize("shared_kib", [64, 99, 163, 227])
@pytest.mark.parametrize("few", [False, True])
def test_every_layer_fits_in_every_card(shared_kib, few):
    limits = Limits(arch=86, multiprocessors=82, shared_bytes=shared_kib * KIB)
    for gqa in GQA_LAYERS.values():
        kernel = attention_kernels(limits, gqa, "f16", few_queries=few).attend
        assert kernel.constexprs["STAGES"] >= 1
        assert kernel.shared_bytes <= limits.shared_bytes


@gpu_only
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("model", GQA_LAYERS)
def test_real_layers(both, model, kv_type):
    options = {
        "gpt-oss": {"sink": 4},
        "flash-next": {"max_picks": 515},
        "gemma4-window": {"beside": [GQA_LAYERS["gemma4-full"]]},
        "gemma4-full": {"beside": [GQA_LAYERS["gemma4-window"]]},
    }.get(model, {})
    for name, sequences in CASES.items():
        error = attention_error(both, GQA_LAYERS[model], sequences, kv_type, **options)
        assert error < MAX_ERROR, name

"""Dense weights share the VRAM pool. Neither its size nor its floor changes a logit."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.core import FEW_ROWS
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.runner.batch import Batch
from ntx_gds.sizes import KIB
from ntx_gds.speculative.config import SpeculativeConfig
from ntx_gds.weights import units
from tests.support.backends import GPU, load, load_with_speculator, random_tokens
from tests.support.deferred import ReplayingBackend
from tests.support.tiny import write_tiny

LONG_PROMPT = random_tokens(FEW_ROWS + 4)
STEPS = [[1], [2], [3], [4]]


@pytest.fixture(autouse=True)
def split_units(monkeypatch):
    """Splits even a tiny model's units at tensor level."""
    monkeypatch.setattr(units, "MIN_PART_BYTES", 16 * KIB)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Returns a quantised model that is quick to run."""
    return write_tiny(tmp_path_factory.mktemp("small") / "small.gguf", layers=4, types=Type.Q8_0)


def units_share(share):
    """Returns a weight budget, beyond the highest floor, for the head and a share of the units."""
    return lambda model: model.head.nbytes + int(share * sum(unit.nbytes for unit in model.units))


def converse(runner, passes, **options):
    """Runs a new sequence. Returns each pass's last logits, and the bytes that it streamed."""
    sequence = CachedSequence()
    logits = []
    streamed_bytes = []
    for tokens in passes:
        bytes_before = sum(runner.weights.traffic.streamed_bytes.values())
        batch = Batch()
        rows = batch.append(runner.pages, sequence, tokens)
        runner.forward(batch, **options)
        logits.append(runner.backend.to_host(runner.logits(rows[-1:])))
        streamed_bytes.append(sum(runner.weights.traffic.streamed_bytes.values()) - bytes_before)
    runner.pages.truncate(sequence, 0)
    return np.concatenate(logits), streamed_bytes


def short_long_short(runner, long_prompt=LONG_PROMPT):
    """Runs a short text, a long one and the short one again. Returns the results of `converse`."""
    results = [converse(runner, passes) for passes in (STEPS, [long_prompt, *STEPS], STEPS)]
    logits, streamed_bytes = zip(*results, strict=True)
    return np.concatenate(logits), streamed_bytes


@pytest.fixture(scope="module")
def expected(small):
    with load(small, context=272) as runner:
        assert runner.plan.is_resident
        logits, _ = short_long_short(runner)
    return logits


@pytest.mark.parametrize("ram_share", [None, 0, 0.4])
@pytest.mark.parametrize(("seed", "vram_share"), [(0, 0.3), (1, 0.6), (2, 0.9)])
def test_logits_are_the_same_at_every_pool_size(small, expected, seed, vram_share, ram_share):
    ram = None
    if ram_share is not None:
        ram = units_share(ram_share)(Decoder(open_gguf(small)))
    backend = ReplayingBackend(seed)
    with load(
        small, backend, weight_budget=units_share(vram_share), ram=ram, context=272
    ) as runner:
        logits, (first, long, last) = short_long_short(runner)
    assert np.array_equal(logits, expected)
    assert first[-1] == last[-1] < long[0]


def test_a_model_that_fits_at_a_low_floor_replays_its_graph_after_a_move(small, expected):
    backend = ReplayingBackend(0)
    with load(small, backend, weight_budget=units_share(0.8), context=272) as runner:
        logits, (first, long, last) = short_long_short(runner)
    assert np.array_equal(logits, expected)
    assert not any(first)
    assert long[0] > 0
    assert not any(last[1:])
    num_passes_in_place = [*first, *long, *last].count(0)
    assert backend.num_replays == num_passes_in_place - 1


@pytest.mark.gpu
@pytest.mark.parametrize("ram", [None, 0])
def test_a_cuda_graph_is_replayed_after_a_move(larger, ram):
    long_prompt = random_tokens(2000)
    with load(larger, "gpu", context=2048) as runner:
        resident, _ = short_long_short(runner, long_prompt)
    with load(larger, "gpu", weight_budget=units_share(0.6), ram=ram, context=2048) as runner:
        logits, (first, long, last) = short_long_short(runner, long_prompt)
        assert runner.backend.used_bytes() <= runner.plan.vram_budget
    assert np.array_equal(logits, resident)
    assert not any(first)
    assert long[0] > 0
    assert not any(last[1:])


@pytest.mark.parametrize("backend", [0, GPU])  # A number is the seed of a deferred backend.
def test_a_self_draft_is_valid_at_any_floor(small, larger, backend):
    if backend != "gpu":
        backend = ReplayingBackend(backend)
    path = larger if backend == "gpu" else small
    options = {"weight_budget": units_share(0.95), "speculative": SpeculativeConfig("self", 4)}
    # On a GPU, the floor moves in larger steps, so only a longer prompt evicts another unit.
    prompt = LONG_PROMPT * (4 if backend == "gpu" else 1)
    with load(path, backend, context=len(prompt) + 12, **options) as runner:
        assert runner.plan.placement.self_draft_bytes
        at_low_floor, _ = converse(runner, STEPS, self_draft=True)
        converse(runner, [prompt])  # Its scratch overwrites the weights that it evicts.
        after_eviction, streamed_bytes = converse(runner, STEPS, self_draft=True)
        assert not any(streamed_bytes)
        converse(runner, STEPS)
        after_return, _ = converse(runner, STEPS, self_draft=True)
    assert np.array_equal(after_return, at_low_floor)
    assert not np.array_equal(after_eviction, at_low_floor)
    assert np.corrcoef(after_eviction.ravel(), at_low_floor.ravel())[0, 1] > 0.9


def test_lookup_drafts_by_default_only_while_units_are_streamed(tiny):
    options = {"weight_budget": units_share(0.5), "speculative": SpeculativeConfig("auto")}
    with load_with_speculator(tiny, context=8192, prefill_rows=16, **options) as loaded:
        runner, speculator = loaded
        assert not speculator.is_active

        long_sequence = CachedSequence()
        Batch().append(runner.pages, long_sequence, [0] * 8100)  # This only takes the pages.
        converse(runner, STEPS)
        assert speculator.is_active

        runner.pages.truncate(long_sequence, 0)
        converse(runner, STEPS)
        assert not speculator.is_active

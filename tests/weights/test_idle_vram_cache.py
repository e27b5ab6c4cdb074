"""Idle scratch and unused KV cache hold streamed weights. Only the bytes on the links show it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.backend.cpu.core import as_bytes
from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.runner.batch import Batch
from ntx_gds.weights.idle_vram_cache import IdleVramCache
from tests.support.backends import GPU, half_resident, load, make_backend, random_tokens, run
from tests.support.deferred import DeferredBackend

MAX_UNIT_BLOCKS = 9
OWNER_BYTE = 7


class FakeUnit:
    def __init__(self, num_blocks, rng):
        self.nbytes = num_blocks * ALIGNMENT
        self.data = rng.integers(256, size=self.nbytes)


def stream_unit(cache, unit, slot):
    """Brings a unit into the slot as a ring would, and checks it. Returns the blocks loaded."""
    slot_bytes = as_bytes(slot)
    slot_bytes.fill(0)
    spans = cache.missing_spans(unit)
    for span in spans:
        assert span.start % ALIGNMENT == span.stop % ALIGNMENT == 0
        slot_bytes[span.start : span.stop] = unit.data[span.start : span.stop]
    cache.complete_slot(unit, slot)
    assert np.array_equal(slot_bytes[: unit.nbytes], unit.data)
    return sum(len(span) for span in spans) // ALIGNMENT


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    region_sizes=st.lists(st.integers(0, 40_000), max_size=5),
    unit_blocks=st.lists(st.integers(1, MAX_UNIT_BLOCKS), max_size=6),
    seed=st.integers(0, 99),
)
def test_units_arrive_whole_and_owners_keep_their_bytes(region_sizes, unit_blocks, seed):
    rng = np.random.default_rng(seed)
    units = [FakeUnit(num_blocks, rng) for num_blocks in unit_blocks]

    def random_busy_bytes(region_bytes):
        busy_bytes = int(rng.integers(region_bytes + 1))
        return busy_bytes if rng.integers(2) else 0

    with make_backend("cpu") as backend:
        regions = [backend.alloc(nbytes) for nbytes in region_sizes]
        slot = backend.alloc(MAX_UNIT_BLOCKS * ALIGNMENT)
        cache = IdleVramCache(backend.compute, regions, groups=[units[:2], units[2:]])

        def run_pass(busy_bytes):
            cache.set_busy_bytes(busy_bytes)
            owned = [
                as_bytes(region)[:nbytes]
                for region, nbytes in zip(regions, busy_bytes, strict=True)
            ]
            for memory in owned:
                memory.fill(OWNER_BYTE)
            loaded_blocks = [stream_unit(cache, unit, slot) for unit in units]
            assert all((memory == OWNER_BYTE).all() for memory in owned)
            return loaded_blocks

        for _ in range(4):
            run_pass([random_busy_bytes(nbytes) for nbytes in region_sizes])
        all_idle = [0] * len(regions)
        run_pass(all_idle)  # This pass fills the cache, and the next one gains from it.
        loaded_blocks = run_pass(all_idle)

    idle_blocks = sum(nbytes // ALIGNMENT for nbytes in region_sizes)
    assert sum(loaded_blocks[:2]) == max(sum(unit_blocks[:2]) - idle_blocks, 0)
    assert sum(loaded_blocks) == max(sum(unit_blocks) - idle_blocks, 0)


def forward(runner, sequence, tokens):
    """Appends the tokens to the sequence in one pass. Returns their rows."""
    batch = Batch()
    rows = batch.append(runner.pages, sequence, tokens)
    runner.forward(batch)
    return rows


def run_and_count(runner, passes):
    """Returns the last logits of each pass, and the bytes that each pass streamed."""
    sequence = CachedSequence()
    logits = []
    streamed_bytes = []
    for tokens in passes:
        bytes_before = sum(runner.weights.traffic.streamed_bytes.values())
        rows = forward(runner, sequence, tokens)
        logits.append(runner.backend.to_host(runner.logits(rows[-1:])))
        streamed_bytes.append(sum(runner.weights.traffic.streamed_bytes.values()) - bytes_before)
    return logits, streamed_bytes


@pytest.mark.slow
@pytest.mark.parametrize("ram_share", [None, 0, 0.5])
@pytest.mark.parametrize("backend", [0, 1, GPU])  # A number is the seed of a deferred backend.
def test_the_links_carry_less_until_the_context_fills(tiny, larger, backend, ram_share):
    path = larger if backend == "gpu" else tiny
    ram = None
    if ram_share is not None:
        ram = int(ram_share * half_resident(Decoder(open_gguf(path))))
    passes = [[1], [2], random_tokens(250), [3], [4], random_tokens(240, 1), [5], [6]]

    def new_backend():
        return backend if backend == "gpu" else DeferredBackend(backend)

    with load(path, new_backend(), ram=ram, context=512) as runner:
        resident_logits, _ = run_and_count(runner, passes)
    with load(path, new_backend(), weight_budget=half_resident, ram=ram, context=512) as runner:
        logits, streamed_bytes = run_and_count(runner, passes)

    assert np.array_equal(logits, resident_logits)
    first, empty, _, _, half_full, _, _, full = streamed_bytes
    bytes_in = runner.plan.placement.bytes_in
    assert empty < half_full < full <= first
    assert first == bytes_in["ram"] + bytes_in["disk"]


def test_a_page_that_is_written_between_passes_is_taken_back(tiny):
    def logits_after_writing_the_last_page(runner):
        sequence = CachedSequence()
        forward(runner, sequence, random_tokens(15))
        forward(runner, sequence, [1])
        last_page = runner.plan.capacity.pages - 1
        data = runner.kv.read(sequence.pages[0])
        runner.kv.write(data, last_page)
        logits = run(runner, [2], [3])
        assert np.array_equal(runner.kv.read(last_page), data)
        return logits

    with (
        load(tiny, shared_pages=0) as resident,
        load(tiny, weight_budget=half_resident, shared_pages=0) as streamed,
    ):
        logits = logits_after_writing_the_last_page(streamed)
        assert np.array_equal(logits, logits_after_writing_the_last_page(resident))

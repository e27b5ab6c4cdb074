"""Idle scratch and unused KV cache hold streamed weights, and nobody can tell but by the bytes on the links."""

from types import SimpleNamespace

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
from tests.support.backends import GPU, half, load, make_backend, random_tokens, run
from tests.support.deferred import DeferredBackend


class Part(SimpleNamespace):
    __hash__ = object.__hash__


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.integers(0, 40_000), max_size=5),
    st.lists(st.integers(1, 9), max_size=6),
    st.integers(0, 99),
)
def test_units_arrive_whole_and_owners_keep_their_bytes(region_sizes, unit_blocks, seed):
    rng = np.random.default_rng(seed)
    units = [
        Part(nbytes=n * ALIGNMENT, data=rng.integers(256, size=n * ALIGNMENT)) for n in unit_blocks
    ]
    with make_backend("cpu") as backend:
        regions, slot = (
            [backend.alloc(nbytes) for nbytes in region_sizes],
            backend.alloc(9 * ALIGNMENT),
        )
        loans = IdleVramCache(backend.compute, regions, [units[:2], units[2:]])

        def one_pass(busy):
            loans.offer(busy)
            owned = [
                as_bytes(region)[:nbytes] for region, nbytes in zip(regions, busy, strict=True)
            ]
            for memory in owned:
                memory.fill(7)
            loaded = []
            for unit in units:
                as_bytes(slot).fill(0)
                for span in (spans := loans.missing(unit)):
                    assert span.start % ALIGNMENT == span.stop % ALIGNMENT == 0
                    as_bytes(slot)[span.start : span.stop] = unit.data[span.start : span.stop]
                loans.complete(unit, slot)
                assert np.array_equal(as_bytes(slot)[: unit.nbytes], unit.data)
                loaded.append(sum(map(len, spans)) // ALIGNMENT)
            assert all((memory == 7).all() for memory in owned)
            return loaded

        for _ in range(4):
            one_pass(
                [int(rng.integers(nbytes + 1)) * int(rng.integers(2)) for nbytes in region_sizes]
            )
        one_pass([0] * len(regions))
        loaded, lent = (
            one_pass([0] * len(regions)),
            sum(nbytes // ALIGNMENT for nbytes in region_sizes),
        )
    assert sum(loaded[:2]) == max(sum(unit_blocks[:2]) - lent, 0) and sum(loaded) == max(
        sum(unit_blocks) - lent, 0
    )


@pytest.mark.parametrize("ram_share", [None, 0, 0.5])
@pytest.mark.parametrize("backend", [0, 1, GPU])
def test_the_links_carry_less_until_the_context_fills(tiny, larger, backend, ram_share):
    def carried(tokens):
        before = sum(runner.weights.traffic.streamed_bytes.values())
        rows = (batch := Batch()).append(runner.pages, sequence, tokens)
        runner.forward(batch)
        logits.append(runner.backend.to_host(runner.logits(rows[-1:])))
        return sum(runner.weights.traffic.streamed_bytes.values()) - before

    passes, results = [[1], [2], random_tokens(250), [3], [4], random_tokens(240, 1), [5], [6]], []
    for room in None, half:
        path, device = (larger, backend) if backend == "gpu" else (tiny, DeferredBackend(backend))
        ram = ram_share and int(ram_share * half(Decoder(open_gguf(path))))
        with load(path, device, room=room, ram=ram, context=512) as runner:
            sequence, logits = CachedSequence(), []
            first, empty, _, _, half_full, _, _, full = map(carried, passes)
            results.append(logits)
    assert np.array_equal(*results)
    held = runner.plan.placement.bytes_in
    assert empty < half_full < full <= first == held["ram"] + held["disk"]


def test_a_page_that_is_written_between_passes_is_taken_back(tiny):
    def continued(runner):
        sequence, last = CachedSequence(), runner.plan.capacity.pages - 1
        for tokens in random_tokens(15), [1]:
            (batch := Batch()).append(runner.pages, sequence, tokens)
            runner.forward(batch)
        runner.kv.write(page := runner.kv.read(sequence.pages[0]), last)
        logits = run(runner, [2], [3])
        assert np.array_equal(runner.kv.read(last), page)
        return logits

    with load(tiny, shared_pages=0) as resident, load(tiny, room=half, shared_pages=0) as streamed:
        assert np.array_equal(continued(streamed), continued(resident))

"""Hits that compute while misses load, and experts that are read on a guess."""

import os
import random
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.backend.cpu.backend import CpuBackend, CpuReader
from ntx_gds.backend.cpu.core import as_bytes
from ntx_gds.backend.cpu.moe import CpuMoeOps
from ntx_gds.errors import NtxError
from ntx_gds.io.reader import Read
from ntx_gds.models.blocks.moe import PREFILL_ROWS, MoE
from ntx_gds.report import Reporter
from ntx_gds.runner.expert_prefetch import MAX_ROWS, PERIOD, TRIAL, WARM_UP, ExpertPrefetch
from ntx_gds.weights.experts.host_fetch import HostFetcher
from tests.support.backends import error, load, random_tokens, run
from tests.support.deferred import DeferredBackend
from tests.support.moe_models import (
    ALL,
    EXPERTS,
    LAYERS,
    USED,
    always_look_ahead,
    least,
    ram_for,
    room_for,
)

TOKENS = [[token] for token in random_tokens(12)]
PASSES = *TOKENS, random_tokens(20), [1, 2, 3], *TOKENS
ROOMY = 8 * USED + 2  # both pools may guess


@pytest.fixture(scope="module")
def expected(moe):
    with load(moe) as runner:
        return run(runner, *PASSES)


def delay_reads(patch, seed):
    """A piece is garbage until it lands, which is at random, or else when it is waited for."""
    rng, pending, start = random.Random(seed), [], CpuReader._start_piece

    def delayed(reader, path, offset, nbytes, out, at):
        if pending and rng.random() < 0.3:
            rng.choice(pending[-20:])()
        as_bytes(out)[at : at + nbytes] = 0x7E
        pending.append(cache(lambda: start(reader, path, offset, nbytes, out, at)()))
        return pending[-1]

    patch.setattr(CpuReader, "_start_piece", delayed)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(ROOMY, ALL - 12), st.integers(0, 6), st.integers(0, 99))
def test_lookahead_changes_no_bit(moe, expected, slots, ram_slots, seed):
    with pytest.MonkeyPatch.context() as patch:
        guessed = always_look_ahead(patch)
        delay_reads(patch, seed)
        with load(
            moe, DeferredBackend(seed), room=room_for(slots), ram=ram_for(moe, ram_slots)
        ) as runner:
            assert np.array_equal(run(runner, *PASSES), expected)
    assert guessed


@pytest.mark.parametrize("ram", [None, 0])
@pytest.mark.parametrize("seed", range(3))
def test_a_prompt_loads_the_next_layer_early_and_each_expert_once(moe, monkeypatch, ram, seed):
    tokens, early, fills = random_tokens(PREFILL_ROWS), [], []
    with load(moe) as runner:
        whole = run(runner, tokens)
    fill, start = HostFetcher._fill, HostFetcher._start_guess
    monkeypatch.setattr(HostFetcher, "_fill", lambda *args: fills.append(args[-2]) or fill(*args))
    monkeypatch.setattr(
        HostFetcher, "_start_guess", lambda *args: start(*args) or early.extend(args[0]._loading)
    )
    delay_reads(monkeypatch, seed)
    with load(moe, DeferredBackend(seed), room=room_for(ROOMY), ram=ram) as runner:
        assert np.array_equal(run(runner, tokens), whole)
    assert len(set(fills)) == len(fills) and {expert // EXPERTS for expert in early} >= {1, 2, 3}


@pytest.mark.parametrize("room", [least, room_for(5)])
def test_a_cramped_cache_guesses_nothing(moe, expected, monkeypatch, room):
    guessed = always_look_ahead(monkeypatch)
    with load(moe, room=room, ram=0) as runner:
        assert np.array_equal(run(runner, *PASSES), expected) and not guessed


def test_a_right_guess_counts_as_a_miss_and_a_wrong_one_as_bytes(moe, monkeypatch):
    guessed, filled, fill = always_look_ahead(monkeypatch), [], HostFetcher._fill
    monkeypatch.setattr(HostFetcher, "_fill", lambda *args: filled.append(args[-2]) or fill(*args))
    with load(moe, room=room_for(ROOMY), ram=0) as runner:
        run(runner, *TOKENS)
        traffic, nbytes = (
            runner.weights.traffic,
            sum(runner._experts._pools.unit(expert).nbytes for expert in filled),
        )
    assert (
        traffic.expert_uses.total() == len(TOKENS) * LAYERS * USED
        and traffic.streamed_bytes["disk"] == nbytes
    )
    assert len(filled) - len(guessed) < traffic.expert_uses["disk"] <= len(filled)


def test_a_failed_guess_stops_the_pass(moe, monkeypatch):
    always_look_ahead(monkeypatch)
    start = HostFetcher._start_guess

    def failing(cache, guess, waiting):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(CpuReader, "_start_piece", lambda *_: lambda: os.read(-1, 1))
            start(cache, guess, waiting)

    monkeypatch.setattr(HostFetcher, "_start_guess", failing)
    with (
        load(moe, room=room_for(ROOMY), ram=0) as runner,
        pytest.raises(NtxError, match="Reading .* failed"),
    ):
        run(runner, *TOKENS)


def test_misses_start_at_once_and_hits_compute_before_any_is_waited_for(moe, monkeypatch):
    log = []

    def note(owner, name, letter):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: log.append(letter) or original(*args))

    with load(moe, room=room_for(ALL // 2), ram=0) as runner:
        runner._embedding.load(lambda nbytes: None)
        note(MoE, "run", " "), note(HostFetcher, "_fill", "s"), note(Read, "wait", "w")
        note(CpuMoeOps, "run_experts", "c")
        run(runner, *TOKENS)
    layers = "".join(log).split()
    for layer in layers:
        misses = layer.count("s")
        assert layer.startswith("s" * misses + "c" * (misses < USED) + "w" * bool(misses))
    assert {1, 2} <= {layer.count("s") for layer in layers}


def test_small_and_large_passes_agree(moe):
    tokens = random_tokens(40)
    with load(moe) as runner:
        assert (
            error(run(runner, tokens[:16], tokens[16:32], tokens[32:]), run(runner, tokens)) < 5e-3
        )


@pytest.mark.parametrize(("seconds_on", "stays_on"), [(0.9, True), (0.99, False), (1.1, False)])
def test_lookahead_stays_on_only_where_it_measures_faster(monkeypatch, seconds_on, stays_on):
    now = [0.0]
    monkeypatch.setattr(
        "ntx_gds.runner.stats.time", type("Clock", (), {"perf_counter": lambda: now[0]})
    )

    def passes(count, seconds, rows=1):
        for _ in range(count):
            with lookahead.one_pass(rows) as on:
                now[0] += seconds if on else 1
                yield on

    with CpuBackend(Reporter()) as backend:
        lookahead = ExpertPrefetch(backend, on_disk=True)
        assert not any(passes(WARM_UP, seconds_on))
        assert sum(passes(TRIAL, seconds_on)) == TRIAL // 2
        assert not any(passes(3, seconds_on, rows=MAX_ROWS + 1))
        assert set(passes(PERIOD - TRIAL, seconds_on)) == {stays_on}
        assert sum(passes(TRIAL, 2 if stays_on else 0.5)) == TRIAL // 2
        assert set(passes(9, 1)) == {not stays_on}

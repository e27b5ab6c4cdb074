"""Sliding-window layers hold only their window, and their prefixes are still reused."""

import random

import numpy as np
import pytest

from ntx_gds.config import Settings
from ntx_gds.evaluate.benchmark import Benchmark
from ntx_gds.kvcache import residency
from ntx_gds.kvcache.disk_cache import DiskCacheConfig
from ntx_gds.kvcache.pages import NO_PAGE, CachedSequence
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.kvcache.residency import IdlePolicy
from ntx_gds.planner.workload import BatchWorkload
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.runtime import Runtime
from ntx_gds.sizes import MIB
from tests.support.backends import GPU, load, logits_of, random_tokens, run
from tests.support.deferred import DeferredBackend
from tests.support.fake_engine import FakeEngine
from tests.support.requests import assert_same_answers, engine_on, finish, make_requests

WINDOW = 32
BUDGET = 32
CONTEXT = 400
TEXT = list(range(CONTEXT - 16))


def make_engine(max_seqs=1, **options):
    return FakeEngine(max_seqs, context=CONTEXT, budget=BUDGET, windows=(WINDOW,), **options)


def test_a_whole_context_fits_in_little_more_than_the_pages_of_group_0():
    engine = make_engine()
    assert engine.capacity.pages == CONTEXT // 16 + 7
    request = engine.add(TEXT[:200], max_tokens=CONTEXT - 200)
    while not request.output_ids:
        engine.step()
    while not request.finished:
        held_pages = [page for page in request.sequence.window_pages[0] if page != NO_PAGE]
        assert WINDOW // 16 <= len(held_pages) <= WINDOW // 16 + 1
        engine.step()
    assert engine.total_rows == CONTEXT - 1


@pytest.mark.parametrize("length", [256, 320, 337, 383])
def test_a_prefix_resumes_with_only_its_last_window_from_ram(length):
    engine = make_engine(spill_pages=100, idle_policy=IdlePolicy(free_pages=0))
    engine.prefill(TEXT)
    assert engine.prefill([*TEXT[:length], 999]) == length
    assert engine.storage.calls["upload"] <= WINDOW // 16 + 1


@pytest.mark.parametrize("length", [1, 16, 33, 200, 383])
def test_a_prefix_resumes_at_any_token_while_its_windows_cost_nothing(length):
    engine = make_engine(shared_pages=100)
    engine.prefill(TEXT)
    assert engine.prefill([*TEXT[:length], 999]) == length


def test_a_prefix_whose_window_is_lost_is_computed_again_and_then_reused():
    engine = make_engine()
    engine.prefill(TEXT)
    assert engine.prefill([*TEXT, 999]) == len(TEXT)
    assert engine.prefill([*TEXT[:96], 999]) == 0
    assert engine.prefill([*TEXT[:96], 998]) == 96
    # The longest prefix that has its window is now the one that was computed again.
    assert engine.prefill([*TEXT[:200], 999]) == 96


def test_a_prompt_that_waits_behind_another_takes_its_pages_and_its_window():
    engine = make_engine(
        max_seqs=2, shared_pages=100, spill_pages=100, idle_policy=IdlePolicy(free_pages=0)
    )
    for last_token in (998, 999):
        engine.add([*TEXT, last_token], max_tokens=2)
    engine.finish()
    assert engine.total_rows == len(TEXT) + 2 * 2


def run_pass(runner, cache, sequence, tokens, end):
    """Computes the sequence's tokens up to `end`, as the engine does. Returns their logits."""
    cache.extend(sequence, tokens, end)
    cache.give_back_memory()
    batch = Batch()
    rows = batch.append(runner.pages, sequence, tokens[sequence.length : end])
    runner.forward(batch)
    logits = logits_of(runner, rows)
    cache.finish_pass()
    cache.cache_full_pages(sequence, tokens)
    return logits


@pytest.mark.parametrize("backend", ["deferred", GPU])
def test_spills_compactions_and_window_moves_change_no_logit(steady_file_of, backend, monkeypatch):
    """Every pass computes one whole page, so a cached page has the bits of a computed one."""
    monkeypatch.setattr(residency, "_MIN_COMPACTION_PAGES", 1)
    path = steady_file_of("gpt-oss")
    rng = random.Random(0)
    first_text = random_tokens(96)
    texts = [first_text, first_text[:64] + random_tokens(32, 1), random_tokens(96, 2)]
    options = {"context": 96, "sequences": 3}
    with load(path, "cpu" if backend == "deferred" else backend, **options) as runner:
        expected = [run(runner, *np.reshape(text, (-1, 16)).tolist()) for text in texts]

    with load(path, DeferredBackend(0) if backend == "deferred" else backend, **options) as runner:
        assert runner.pages.windows
        cache = PrefixCache(runner.pages, runner.kv, 30, idle_policy=IdlePolicy(free_pages=0))
        running = {}
        starts = set()
        for _ in range(40):
            index = rng.randrange(len(texts))
            text = texts[index]
            if index not in running:
                running[index] = CachedSequence()
                max_start = 16 * rng.randrange(6)
                cache.acquire_prefix(running[index], text[: max_start + 1], max_start)
                starts.add(running[index].length)
            sequence = running[index]
            start = sequence.length
            logits = run_pass(runner, cache, sequence, text, start + 16)
            assert np.array_equal(logits, expected[index][start : start + 16])
            if sequence.length == len(text):
                cache.release(running.pop(index), text, preempted=False)
        assert max(starts) > 32


@pytest.mark.parametrize("name", ["gpt-oss", "converted-deepseek4"])
def test_pages_that_were_saved_without_windows_give_the_same_answer(steady_file_of, tmp_path, name):
    path = steady_file_of(name)
    config = DiskCacheConfig(tmp_path, 64 * MIB)
    prompt = random_tokens(300)

    def answer_after_restart(**options):
        requests = make_requests(path, [prompt], max_tokens=4, context=320)
        with load(path, context=320, **options) as runner, engine_on(runner, config) as engine:
            finish(engine, requests)
            engine.flush_pages()
        return requests

    computed = answer_after_restart()
    loaded = answer_after_restart()
    # A KV cache in RAM needs every layer of every page, and saves them for its next run.
    in_ram = [answer_after_restart(kv_in_ram=True)[0] for _ in range(2)]
    assert [request.cached_tokens for request in (*loaded, *in_ram)] == [299, 0, 299]
    assert_same_answers([*loaded, *in_ram], computed * 3)


def test_a_long_context_takes_little_more_than_half_of_the_vram(steady_file_of):
    settings = Settings(model=str(steady_file_of("gpt-oss")), context=65536, backend="cpu")
    with Runtime(settings, Reporter()).planned(BatchWorkload(1, 10, 10)) as (_, plan, _):
        whole_bytes = 65536 // 16 * plan.layout.stored_page_bytes
        assert whole_bytes / 2 < plan.kv_bytes < 0.6 * whole_bytes


def test_bench_rewinds_to_a_depth_that_its_windows_have_left(steady_file_of):
    path = steady_file_of("gpt-oss")
    hashes = []
    # A KV cache in RAM has no window groups.
    for options in ({"kv_in_ram": True}, {"shared_pages": 0}):
        with load(path, context=640, prefill_rows=16, **options) as runner:
            benchmark = Benchmark(runner, depth=500, seed=0)
            hashes.append(benchmark.run(rows=16, passes=4, repetitions=2)[1])
    assert runner.pages.num_taken < 564 // 16 + 8
    assert hashes[0] == hashes[1]

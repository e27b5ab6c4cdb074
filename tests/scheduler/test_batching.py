"""An answer is the same alone, in company, after a preemption and from a cached prefix."""

import sqlite3
import stat
from contextlib import closing

import numpy as np
import pytest

from ntx_gds.errors import NtxError
from ntx_gds.kvcache.disk_cache import FILE_NAME, DiskCacheConfig
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.report import Reporter
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.speculative.config import SpeculativeConfig
from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.backends import GPU, half, load_drafted, random_tokens
from tests.support.deferred import DeferredBackend
from tests.support.recorder import Recorder
from tests.support.requests import (
    CONTEXT,
    PROMPTS,
    assert_same,
    cached_after_restart,
    finish,
    generations,
    scheduler_for,
)
from tests.support.small_model import SIZES
from tests.support.tiny import write_tiny


@pytest.fixture(scope="module")
def alone(small):
    answers = generations(small)
    with load_drafted(small, context=CONTEXT) as (runner, _):
        for answer in answers:
            EngineLoop(runner, None, Reporter()).complete([answer])
    return answers


@pytest.mark.parametrize("drafter", ["none", "lookup", "self", "model"])
@pytest.mark.parametrize("backend", ["cpu", "deferred", GPU])
def test_a_crowded_cache_changes_no_answer(small, alone, backend, drafter):
    speculative = SpeculativeConfig(
        Decoder(open_gguf(small)) if drafter == "model" else drafter,
        None if drafter == "none" else 4,
    )
    options = {
        "context": CONTEXT,
        "sequences": 6,
        "shared_pages": 12,
        "prefill_rows": 0,
        "speculative": speculative,
    }
    if backend == "deferred":
        backend, options["room"] = DeferredBackend(0), half
    with load_drafted(small, backend, **options) as (runner, speculator):
        engine = EngineLoop(
            runner, speculator, Reporter(), PrefixCache(runner.pages, runner.kv, spill_pages=40)
        )
        assert_same(finish(engine, generations(small)), alone)
        assert engine.preemptions
        assert_same(again := finish(engine, generations(small)), alone)
        assert [each.cached_tokens for each in again] == [len(prompt) - 1 for prompt in PROMPTS]


@pytest.mark.parametrize("backend", ["cpu", "emulated", GPU])
def test_a_page_moves_whole(small, backend):
    with load_drafted(small, backend, context=CONTEXT, shared_pages=0) as (runner, _):
        pages = [bytes(random_tokens(runner.kv.page_bytes, seed, 256)) for seed in range(3)]
        for page, data in enumerate(pages):
            runner.kv.write(np.frombuffer(data, np.uint8), page)
        runner.kv.copy(0, 1)
        assert [runner.kv.read(page).tobytes() for page in range(3)] == [
            pages[0],
            pages[0],
            pages[2],
        ]


def test_a_cancelled_request_keeps_its_prefix(small, alone):
    with scheduler_for(small) as engine:
        engine.add(first := generations(small)[-1])
        engine.step()
        engine.cancel(first)
        assert not engine.busy
        assert_same(retried := finish(engine, generations(small)[-1:]), alone[-1:])
        assert retried[0].cached_tokens == len(PROMPTS[-1]) - 1


def test_one_failure_spares_the_others(small, alone):
    class Hopeless:
        def allowed(self):
            return [False] * 300

    with scheduler_for(small) as engine:
        failing = GenerationRequest(
            PROMPTS[0],
            load_tokenizer(open_gguf(small)),
            SamplerConfig(),
            CONTEXT,
            constraint=Hopeless(),
        )
        assert_same(finish(engine, [failing, *generations(small)[:2]])[1:], alone[:2])
        assert "No token" in str(failing.error)


def test_the_prompt_cache_outlives_a_restart_for_its_own_model_only(small, tmp_path):
    cache = DiskCacheConfig(tmp_path / "cache", 1 << 20)
    first = cached_after_restart(small, cache)
    again = cached_after_restart(small, cache)
    assert_same([again], [first])
    assert (first.cached_tokens, again.cached_tokens) == (0, len(PROMPTS[-1]) - 1)
    assert cached_after_restart(small, cache, [[*PROMPTS[-1][:21], 299]]).cached_tokens == 21
    assert cached_after_restart(small, cache, kv_type="q8_0").cached_tokens == 0
    other = write_tiny(tmp_path / "other.gguf", layers=3, seed=1, **SIZES)
    assert cached_after_restart(other, cache).cached_tokens == 0
    assert stat.S_IMODE((cache.folder / FILE_NAME).stat().st_mode) == 0o600


def test_the_prompt_cache_keeps_to_its_size_by_dropping_the_oldest(small, tmp_path):
    prompts = [random_tokens(60, seed) for seed in range(1, 9)]
    for size in (1 << 20, 300_000):
        for prompt in prompts:
            cached_after_restart(small, cache := DiskCacheConfig(tmp_path, size), [prompt])
            assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= size
    assert cached_after_restart(small, cache, prompts[-1:]).cached_tokens == 59
    assert cached_after_restart(small, cache, prompts[:1]).cached_tokens == 0


def test_a_damaged_prompt_cache_costs_only_time(small, tmp_path):
    cache, reporter = DiskCacheConfig(tmp_path, 1 << 20), Recorder()
    first = cached_after_restart(small, cache)
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as db, db:
        db.execute("UPDATE contents SET data = zeroblob(length(data)) WHERE id = 2")
    assert_same([again := cached_after_restart(small, cache)], [first])
    assert again.cached_tokens == 16
    assert cached_after_restart(small, cache).cached_tokens == len(PROMPTS[-1]) - 1
    (tmp_path / FILE_NAME).write_bytes(b"not a database" * 999)
    assert_same([cached_after_restart(small, cache, reporter=reporter)], [first])
    assert reporter.text.count("The prompt cache") == 1
    with pytest.raises(NtxError, match="writable folder"):
        cached_after_restart(small, DiskCacheConfig(tmp_path / FILE_NAME, 1 << 20))

"""An answer is the same alone, in a batch, after a preemption and from a cached prefix."""

import numpy as np
import pytest

from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.report import Reporter
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.speculative.config import SpeculativeConfig
from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.backends import GPU, half_resident, load_with_speculator, random_tokens
from tests.support.deferred import DeferredBackend
from tests.support.requests import (
    CONTEXT,
    PROMPTS,
    assert_same_answers,
    finish,
    make_requests,
    open_engine,
)

FULLY_CACHED = len(PROMPTS[-1]) - 1  # A prompt's last token is always computed.


@pytest.fixture(scope="module")
def alone(small):
    """Gives the finished requests for all the prompts, each run on its own."""
    requests = make_requests(small)
    with load_with_speculator(small, context=CONTEXT) as (runner, _):
        for request in requests:
            EngineLoop(runner, None, Reporter()).complete([request])
    return requests


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["none", "lookup", "self", "model"])
@pytest.mark.parametrize("backend", ["cpu", "deferred", GPU])
def test_a_crowded_cache_changes_no_answer(small, alone, backend, drafter):
    nodes = None if drafter == "none" else 4
    if drafter == "model":
        drafter = Decoder(open_gguf(small))
    options = {
        "context": CONTEXT,
        "sequences": 6,
        "shared_pages": 12,
        "prefill_rows": 0,
        "speculative": SpeculativeConfig(drafter, nodes),
    }
    if backend == "deferred":
        backend = DeferredBackend(0)
        options["weight_budget"] = half_resident

    with load_with_speculator(small, backend, **options) as (runner, speculator):
        prefix_cache = PrefixCache(runner.pages, runner.kv, spill_pages=40)
        engine = EngineLoop(runner, speculator, Reporter(), prefix_cache)
        assert_same_answers(finish(engine, make_requests(small)), alone)
        assert engine.preemptions

        repeated = finish(engine, make_requests(small))
        assert_same_answers(repeated, alone)
        cached_tokens = [request.cached_tokens for request in repeated]
        assert cached_tokens == [len(prompt) - 1 for prompt in PROMPTS]


@pytest.mark.parametrize("backend", ["cpu", "emulated", GPU])
def test_a_page_moves_whole(small, backend):
    with load_with_speculator(small, backend, context=CONTEXT, shared_pages=0) as (runner, _):
        written = [bytes(random_tokens(runner.kv.page_bytes, seed, 256)) for seed in range(3)]
        for page, data in enumerate(written):
            runner.kv.write(np.frombuffer(data, np.uint8), page)
        runner.kv.copy(0, 1)
        found = [runner.kv.read(page).tobytes() for page in range(3)]
        assert found == [written[0], written[0], written[2]]


def test_a_cancelled_request_keeps_its_prefix(small, alone):
    cancelled = make_requests(small)[-1]
    retried = make_requests(small)[-1]
    with open_engine(small) as engine:
        engine.add(cancelled)
        engine.step()
        engine.cancel(cancelled)
        assert not engine.busy
        finish(engine, [retried])
    assert_same_answers([retried], alone[-1:])
    assert retried.cached_tokens == FULLY_CACHED


def test_one_failure_spares_the_others(small, alone):
    class AllowsNothing:
        def allowed(self):
            return [False] * 300

    tokenizer = load_tokenizer(open_gguf(small))
    failing = GenerationRequest(
        PROMPTS[0], tokenizer, SamplerConfig(), CONTEXT, constraint=AllowsNothing()
    )
    others = make_requests(small)[:2]
    with open_engine(small) as engine:
        finish(engine, [failing, *others])
    assert_same_answers(others, alone[:2])
    assert "No token" in str(failing.error)

"""A prompt's scores are the model's own, whatever the caches hold and whoever shares its passes."""

import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from ntx_gds.backend.cpu.backend import CpuBackend
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.hub.convert.convert import convert
from ntx_gds.kvcache.disk_cache import DiskCacheConfig
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.kvcache.state_checkpoints import CheckpointPolicy
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.report import Reporter
from ntx_gds.sampling.prompt_scores import PromptScores
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.scheduler import scoring
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.sizes import MIB
from ntx_gds.speculative.config import SpeculativeConfig
from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.backends import GPU, load, load_with_speculator, random_tokens, run
from tests.support.deferred import DeferredBackend
from tests.support.fake_engine import FakeEngine, fake_score
from tests.support.hf_models import save_model
from tests.support.requests import engine_on, finish

CONTEXT = 1024
CHUNK_ROWS = 64
NUM_TOP = 3
# The KV cache has FP16, and a GPU rounds the activations of a batch to that too.
TOLERANCE = 0.05


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(CpuBackend, "chunk_rows", CHUNK_ROWS)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Returns a transformers model and its GGUF file. No row of its logits is 16-byte aligned."""
    folder = tmp_path_factory.mktemp("scoring")
    model = save_model(folder / "source", vocab_size=447, hidden_size=256, intermediate_size=256)
    convert(folder / "source", folder / "model.gguf", "F32", Reporter())
    return model, folder / "model.gguf"


@contextmanager
def open_engine(path, backend="cpu", **options):
    device = DeferredBackend(0) if backend == "deferred" else backend
    options = {"context": CONTEXT, "sequences": 4} | options
    with load_with_speculator(path, device, **options) as (runner, speculator):
        policy = CheckpointPolicy(max_checkpoints=8, for_turns=True)
        prefix_cache = PrefixCache(runner.pages, runner.kv, checkpoint_policy=policy)
        yield EngineLoop(runner, speculator, Reporter(), prefix_cache)


def new_request(path, prompt, max_tokens=0, num_top=NUM_TOP, score=True, context=CONTEXT):
    request = GenerationRequest(
        prompt,
        load_tokenizer(open_gguf(path)),
        SamplerConfig(temperature=0),
        context,
        max_tokens,
        top_logprobs=num_top,
        score_prompt=score,
    )
    request.stop_ids = frozenset()
    return request


def assert_scores(request, logits):
    """Checks a request against the logits of all its tokens, which are [token, vocabulary]."""
    assert request.finished
    assert request.error is None
    expected = torch.log_softmax(torch.tensor(logits), -1).numpy()
    next_logprobs = expected[np.arange(len(expected) - 1), request.token_ids[1:]]
    scores = request.prompt_scores
    if scores is None:
        answer_logprobs = next_logprobs[request.prompt_tokens - 1 :]
        np.testing.assert_allclose(request.logprobs, answer_logprobs, atol=TOLERANCE)
        return

    assert scores.is_complete
    np.testing.assert_allclose([*scores.logprobs, *request.logprobs], next_logprobs, atol=TOLERANCE)
    prompt_rows = expected[: request.prompt_tokens - 1]
    largest = -np.sort(-prompt_rows)[:, : scores.num_top]
    np.testing.assert_allclose(scores.top_logprobs, largest, atol=TOLERANCE)
    of_top_ids = np.take_along_axis(prompt_rows, scores.top_ids, axis=-1)
    np.testing.assert_allclose(scores.top_logprobs, of_top_ids, atol=TOLERANCE)


def assert_as_transformers(model, requests):
    for request in requests:
        assert_scores(request, model(torch.tensor([request.token_ids])).logits[0].numpy())


def assert_as_one_plain_pass(path, backend, requests):
    with load(path, "gpu" if backend == "gpu" else "cpu", context=CONTEXT) as reference:
        for request in requests:
            assert_scores(request, run(reference, request.token_ids))


def choices_of(context, num_choices=4):
    """Returns the prompts of a multiple-choice question."""
    return [[*context, choice, *random_tokens(choice, choice)] for choice in range(num_choices)]


@pytest.mark.parametrize("backend", ["cpu", "emulated", GPU])
def test_scores_are_those_of_transformers(converted, backend):
    model, path = converted
    last_token = model.config.vocab_size - 1
    requests = [
        new_request(path, [*random_tokens(64), last_token, 0, 1], max_tokens=2),
        new_request(path, random_tokens(5, seed=1), max_tokens=2, score=False),
        new_request(path, random_tokens(9, seed=2), num_top=0),
        new_request(path, [7]),
    ]
    with open_engine(path, backend) as engine:
        finish(engine, requests)
        assert engine.prefill.passes == 1
    assert [len(request.output_ids) for request in requests] == [2, 2, 0, 0]
    assert {request.finish_reason for request in requests} == {"length"}
    assert_as_transformers(model, requests)


@pytest.mark.parametrize("backend", ["deferred", GPU])
def test_a_prompt_is_scored_over_several_long_passes(converted, backend):
    model, path = converted
    budget = 5 * CHUNK_ROWS
    requests = [new_request(path, prompt) for prompt in choices_of(random_tokens(3 * budget), 2)]
    with open_engine(path, backend, prefill_rows=budget) as engine:
        finish(engine, requests)
        assert engine.prefill.passes >= 3
        assert engine.prefill.tokens < 3 * budget + 2 * PAGE_SIZE
    assert_as_transformers(model, requests)


@pytest.mark.parametrize("backend", ["deferred", GPU])
@pytest.mark.parametrize("length", [95, 96, 97])
def test_the_choices_of_a_question_compute_it_once_in_one_pass(converted, backend, length):
    model, path = converted
    requests = [new_request(path, prompt) for prompt in choices_of(random_tokens(length))]
    with open_engine(path, backend) as engine:
        finish(engine, requests)
        assert (engine.prefill.passes, engine.decode.passes) == (1, 0)
    shared_tokens = (length - 1) // PAGE_SIZE * PAGE_SIZE
    assert [request.cached_tokens for request in requests] == [0, *[shared_tokens] * 3]
    assert_as_transformers(model, requests)


def test_a_cached_prefix_is_used_only_as_far_as_its_scores_are_known(converted):
    model, path = converted
    text = random_tokens(70)
    cached_tokens_of = {
        new_request(path, text, max_tokens=1, score=False): 0,
        new_request(path, text[:50]): 0,
        new_request(path, text): 49,
        new_request(path, [*text[:60], 299, 5], num_top=1): 59,
        new_request(path, text, max_tokens=2): 69,
        new_request(path, text, num_top=NUM_TOP + 1): 0,
    }
    with open_engine(path) as engine:
        for request, cached_tokens in cached_tokens_of.items():
            finish(engine, [request])
            assert request.cached_tokens == cached_tokens
    assert_as_transformers(model, cached_tokens_of)


def test_pages_on_the_disk_do_not_stand_in_for_scores(converted, tmp_path):
    model, path = converted
    text = random_tokens(70)
    plain = [new_request(path, text, max_tokens=1, score=False) for _ in range(2)]
    scored = new_request(path, text)
    with load(path, context=CONTEXT) as runner:
        for request in [*plain, scored]:
            with engine_on(runner, DiskCacheConfig(tmp_path, 16 * MIB)) as engine:
                finish(engine, [request])
                engine.flush_pages()
                engine.complete([])  # This empties the prefix cache in memory.
    assert plain[1].cached_tokens > 0
    assert scored.cached_tokens == 0
    assert_as_transformers(model, [scored])


@pytest.mark.parametrize("backend", ["deferred", GPU])
def test_a_cancelled_prompt_is_dropped_unless_it_lends_its_scores(converted, backend):
    model, path = converted
    text = random_tokens(50)
    unrelated = new_request(path, random_tokens(300, seed=1))  # A short pass is one CUDA graph.
    lender, borrower = (new_request(path, prompt) for prompt in choices_of(text, 2))
    with open_engine(path, backend) as engine:
        # The borrower takes these pages, so it relies on the lender for nothing but scores.
        finish(engine, [new_request(path, text, max_tokens=1, score=False)])
        for request in (unrelated, lender, borrower):
            engine.add(request)
        assert engine.step(lambda request: request is not borrower) == [lender, borrower]
    assert borrower.cached_tokens == len(text) - 1
    assert_as_transformers(model, [borrower])


@pytest.mark.parametrize("backend", ["deferred", GPU])
@pytest.mark.parametrize(
    ("name", "drafter"),
    [("qwen35", "mtp"), ("qwen35", "self"), ("gpt-oss", "lookup"), ("glm4moe", "mtp")],
)
def test_scores_survive_a_crowded_cache_with_drafts(steady_file_of, backend, name, drafter):
    path = steady_file_of(name)
    context = 96
    rng = random.Random(0)
    text = random_tokens(50)
    # These start together, and outgrow the cache.
    requests = [new_request(path, text[n : n + 9], context, context=context) for n in range(3)]
    for index in range(10):
        prompt = text[: rng.randrange(8, 50)] + random_tokens(rng.randrange(4), seed=index)
        max_tokens = rng.randrange(2)
        score = max_tokens == 0 or rng.random() < 0.7
        requests.append(new_request(path, prompt, max_tokens, score=score, context=context))

    options = {"context": context, "shared_pages": 9, "prefill_rows": 0}
    with open_engine(path, backend, speculative=SpeculativeConfig(drafter, 6), **options) as engine:
        finish(engine, requests)
        assert engine.preemptions
    assert_as_one_plain_pass(path, backend, requests)


@pytest.mark.parametrize("seed", range(12))
def test_no_schedule_loses_a_score(seed):
    """Prompts arrive and are cancelled at random, in a fake model whose scores are hashes."""
    rng = random.Random(seed)
    policy = CheckpointPolicy(4, for_turns=True) if seed % 3 == 1 else None
    windows = (20,) if seed % 3 == 2 else ()
    engine = FakeEngine(5, 14, policy=policy, budget=rng.choice([20, 96]), windows=windows)
    texts = [random_tokens(60, seed, vocabulary=3) for seed in range(3)]
    requests = []
    cancelled = set()
    while engine.busy or len(requests) < 60:
        for _ in range(rng.randrange(4) if engine.busy else 3):
            prompt = rng.choice(texts)[: rng.randrange(1, 60)] + [rng.randrange(3)]
            if len(requests) < 60:
                requests.append(engine.add(prompt, rng.choice([1, 1, 30]), rng.random() < 0.8))
        leaving = [each for each in requests if not each.finished and rng.random() < 0.02]
        cancelled.update(leaving)
        engine.step(leaving)

    scored = [each for each in requests if each.prompt_scores and each not in cancelled]
    assert any(request.cached_tokens for request in scored)
    for request in scored:
        scores = request.prompt_scores
        expected = [fake_score(request.token_ids[: row + 2]) for row in range(scores.total_rows)]
        assert scores.is_complete
        assert scores.logprobs.tolist() == expected


def test_logits_that_are_not_finite_fail_the_lender_and_its_borrower(converted, monkeypatch):
    _, path = converted
    text = random_tokens(40)
    requests = [new_request(path, prompt) for prompt in choices_of(text, 2)]
    healthy = new_request(path, random_tokens(9, seed=1))
    with open_engine(path) as engine:
        compute_logits = engine.runner.logits

        def spoil_the_first_row(rows):
            logits = compute_logits(rows)
            if rows[0] == 0:
                engine.runner.backend.from_host(np.full(1, np.nan, np.float32), logits)
            return logits

        monkeypatch.setattr(engine.runner, "logits", spoil_the_first_row)
        finish(engine, [*requests, healthy])
    assert all("not finite" in str(request.error) for request in requests)
    assert healthy.error is None


def test_lenders_are_forgotten_beyond_a_size(monkeypatch):
    first, second, third = (PromptScores([n, 1, 2, 3], NUM_TOP) for n in (0, 1, 0))
    monkeypatch.setattr(scoring, "_MAX_LENDER_BYTES", first.nbytes)
    lenders = scoring.Lenders()
    for scores in (first, second, third):
        lenders.add(scores)
    assert third.lender is None

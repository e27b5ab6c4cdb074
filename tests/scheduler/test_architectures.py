"""Answers survive batching, preemption, rejected drafts and cached prefixes."""

import functools
import json
import sqlite3
from contextlib import closing, contextmanager

import pytest

from ntx_gds import LLM, SamplingParams
from ntx_gds.config import Settings
from ntx_gds.kvcache.disk_cache import FILE_NAME, DiskCacheConfig
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.kvcache.state_checkpoints import CheckpointPolicy
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.sizes import MIB
from ntx_gds.speculative.config import SpeculativeConfig
from tests.support.architecture_models import ARCHITECTURES
from tests.support.architectures import SHAPES
from tests.support.backends import load, load_with_speculator, random_tokens
from tests.support.batch_jobs import texts
from tests.support.converted import MAIN_MODELS, RECIPES
from tests.support.deferred import DeferredBackend
from tests.support.program import ntx
from tests.support.requests import (
    CONTEXT,
    PROMPTS,
    answer_after_restart,
    assert_same_answers,
    finish,
    make_requests,
)
from tests.support.strict import assert_greedy

MAX_TOKENS = 36
MAX_SEQS = 4


def long_requests(path, greedy=False):
    """Makes requests that ignore stop tokens, so that together they outgrow the KV cache."""
    prompts = PROMPTS[:5]
    if greedy:  # The first request of each call is greedy.
        requests = [make_requests(path, [prompt], MAX_TOKENS)[0] for prompt in prompts]
    else:
        requests = make_requests(path, prompts, MAX_TOKENS)
    for request in requests:
        request.stop_ids = frozenset()
    return requests


@contextmanager
def crowded_engine(path, backend, drafter, max_checkpoints):
    """Yields an engine loop with too few KV pages. As `model`, the drafter is the same file."""
    nodes = None if drafter == "none" else 12
    if drafter == "model":
        drafter = Decoder(open_gguf(path))
    options = {
        "context": CONTEXT,
        "sequences": MAX_SEQS,
        "shared_pages": 9,
        "prefill_rows": 0,
        "speculative": SpeculativeConfig(drafter, nodes),
    }
    policy = CheckpointPolicy(max_checkpoints, for_turns=True)
    with load_with_speculator(path, backend, **options) as (runner, speculator):
        prefix_cache = PrefixCache(
            runner.pages, runner.kv, spill_pages=40, checkpoint_policy=policy
        )
        yield EngineLoop(runner, speculator, Reporter(), prefix_cache)


@pytest.fixture(scope="module")
def alone(steady_file_of):
    """Gives a function from an architecture to its finished requests, each run on its own."""

    @functools.cache
    def run_alone(name):
        path = steady_file_of(name)
        requests = long_requests(path)
        with load(path, context=CONTEXT) as runner:
            for request in requests:
                EngineLoop(runner, None, Reporter()).complete([request])
        return requests

    return run_alone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "drafter", "max_checkpoints"),
    [
        *((name, "model", 9) for name in (*SHAPES, *MAIN_MODELS)),
        *((name, "mtp", 2) for name in MAIN_MODELS if RECIPES[name].has_mtp),
        ("qwen35", "none", 0),
        ("qwen35", "self", 2),
        ("qwen35", "mtp", 9),
        ("qwen35moe", "mtp", 1),
        ("glm4moe", "mtp", 0),
    ],
)
def test_a_crowded_cache_changes_no_answer(steady_file_of, alone, name, drafter, max_checkpoints):
    path = steady_file_of(name)
    with crowded_engine(path, DeferredBackend(0), drafter, max_checkpoints) as engine:
        for _ in range(2):
            assert_same_answers(finish(engine, long_requests(path)), alone(name))
        assert engine.preemptions
        pool = engine.runner.pages
        assert len(pool.free_state_slots) == (MAX_SEQS if pool.is_recurrent else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_crowded_cache_changes_no_answer_on_a_gpu(steady_file_of, name):
    """A GPU rounds a batch's rows to FP16, so an answer may leave plain decoding at a near tie.

    The answers are greedy, so that the logits show how near the tie was.
    """
    path = steady_file_of(name)
    requests = []
    with crowded_engine(path, "gpu", "model", max_checkpoints=9) as engine:
        for _ in range(2):
            requests += finish(engine, long_requests(path, greedy=True))
        assert engine.preemptions
    with load(path, "gpu", context=CONTEXT) as reference:
        for request in requests:
            assert len(request.output_ids) == MAX_TOKENS
            prompt = request.token_ids[: request.prompt_tokens]
            assert_greedy(reference, prompt, request.output_ids, request.logprobs, margin=0.03)


def test_a_recurrent_model_accepts_its_self_draft(steady_file_of, alone):
    path = steady_file_of("qwen35")
    requests = long_requests(path)[:1]
    speculative = SpeculativeConfig("self", 16)
    with load_with_speculator(path, context=CONTEXT, speculative=speculative) as (
        runner,
        speculator,
    ):
        engine = EngineLoop(runner, speculator, Reporter())
        engine.complete(requests)
    assert_same_answers(requests, alone("qwen35")[:1])
    assert engine.decode.tokens > 3 * engine.decode.passes


def test_a_recurrent_model_resumes_from_the_nearest_checkpoint(steady_file_of):
    path = steady_file_of("qwen35moe")
    context = 1024
    text = random_tokens(700)
    runtime = Runtime(Settings(model=str(path), context=context, backend="cpu"), Reporter())

    def new_request(prompt):
        (request,) = make_requests(path, [prompt], 5, context=context)
        return request

    with runtime.engine(InteractiveWorkload(2)) as engine, load(path, context=context) as uncached:
        first_turn = new_request(text)
        finish(engine, [first_turn])
        for prompt, cached_tokens in (
            ([*first_turn.token_ids, 5, 6], 704),  # This resumes after the first turn's answer.
            ([*text[:-2], 5, 6], 692),
            ([*text[:660], 299], 636),
            ([*text[:300], 299], 188),
            ([*text[:300], 298], 300),  # This resumes where the previous prompt diverged.
        ):
            request = new_request(prompt)
            finish(engine, [request])
            assert request.cached_tokens == cached_tokens
            expected = new_request(prompt)
            EngineLoop(uncached, None, Reporter()).complete([expected])
            assert_same_answers([request], [expected])


def test_checkpoints_outlive_a_restart_and_a_damaged_one_costs_only_time(steady_file_of, tmp_path):
    path = steady_file_of("qwen35")
    cache = DiskCacheConfig(tmp_path, 16 * MIB)
    first = answer_after_restart(path, cache)
    again = answer_after_restart(path, cache)
    assert first.cached_tokens == 0
    assert again.cached_tokens == len(PROMPTS[-1]) - 8

    # Only the row of a checkpoint has more than a page of tokens.
    checkpoint_ids = "SELECT id FROM pages WHERE length(tokens) > 64"
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as db, db:
        db.execute(f"UPDATE contents SET crc = 0 WHERE id IN ({checkpoint_ids})")
    damaged = answer_after_restart(path, cache)
    assert damaged.cached_tokens == 0
    assert_same_answers([again, damaged], [first, first])


def test_vram_for_recurrent_states_limits_the_number_of_sequences(steady_file_of):
    path = steady_file_of("qwen35")

    def max_seqs(vram):
        settings = Settings(model=str(path), context=256, vram=vram, backend="cpu")
        with Runtime(settings, Reporter()).planned(InteractiveWorkload(256)) as (_, plan, _):
            assert plan.vram_bytes <= plan.vram_budget
            assert plan.is_resident
            return plan.capacity.sequences

    assert 1 < max_seqs("8MiB") < max_seqs("32MiB") < max_seqs("1GiB") == 256


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_the_commands_and_the_python_api_agree(steady_file_of, name, tmp_path):
    path = steady_file_of(name)
    options = ["-m", path, "-t", 0, "-n", 8, "-c", 128]
    with LLM(path, context=128, backend="cpu") as llm:
        messages = [{"role": "user", "content": "Hi"}]
        completion = llm.chat(messages, SamplingParams(temperature=0, max_tokens=8))

    draft = "mtp" if SHAPES[name].with_mtp else "lookup"
    generated = ntx("generate", "-p", "Hi", "--json", "--draft", draft, *options)
    assert json.loads(generated.stdout)["tokens"] == completion.tokens

    input_file = tmp_path / "in.txt"
    output_file = tmp_path / "out.jsonl"
    input_file.write_text("Hi\nHo\n")
    ntx("batch", input_file, "-o", output_file, *options)
    assert texts(output_file)[1] == completion.text

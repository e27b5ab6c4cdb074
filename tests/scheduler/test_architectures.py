"""Answers survive company, preemption, rejected drafts and reused prefixes."""

import json
import sqlite3
from contextlib import closing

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
from tests.support.architectures import SHAPES
from tests.support.backends import load, load_drafted, random_tokens
from tests.support.batch_jobs import texts
from tests.support.deferred import DeferredBackend
from tests.support.program import ntx
from tests.support.requests import (
    CONTEXT,
    PROMPTS,
    assert_same,
    cached_after_restart,
    finish,
    generations,
)
from tests.support.strict import assert_greedy


def answers(path, greedy=False):
    prompts = PROMPTS[:5]
    endless = (
        [generations(path, [each], 36)[0] for each in prompts]
        if greedy
        else generations(path, prompts, 36)
    )
    for answer in endless:
        answer.stop_ids = frozenset()  # so that they outgrow the cache
    return endless


@pytest.fixture(scope="module")
def alone(steady_file_of):
    known = {}

    def of(name):
        if name not in known:
            with load_drafted(steady_file_of(name), context=CONTEXT) as (runner, _):
                for answer in known.setdefault(name, answers(steady_file_of(name))):
                    EngineLoop(runner, None, Reporter()).complete([answer])
        return known[name]

    return of


@pytest.mark.parametrize(
    ("name", "drafter", "states"),
    [
        *((name, "model", 9) for name in SHAPES),
        ("qwen35", "none", 0),
        ("qwen35", "self", 2),
        ("qwen35", "mtp", 9),
        ("qwen35moe", "mtp", 1),
        ("glm4moe", "mtp", 0),
    ],
)
def test_a_crowded_cache_changes_no_answer(steady_file_of, alone, name, drafter, states):
    path = steady_file_of(name)
    speculative = SpeculativeConfig(
        Decoder(open_gguf(path)) if drafter == "model" else drafter,
        None if drafter == "none" else 12,
    )
    options = {
        "context": CONTEXT,
        "sequences": 4,
        "shared_pages": 9,
        "prefill_rows": 0,
        "speculative": speculative,
    }
    with load_drafted(path, DeferredBackend(0), **options) as (runner, speculator):
        prefixes = PrefixCache(runner.pages, runner.kv, 40, None, CheckpointPolicy(states, True))
        engine = EngineLoop(runner, speculator, Reporter(), prefixes)
        for _ in range(2):
            assert_same(finish(engine, answers(path)), alone(name))
        assert engine.preemptions
        assert len(runner.pages.free_slots) == 4 * runner.pages.is_recurrent


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES)
def test_a_crowded_cache_changes_no_answer_on_a_gpu(steady_file_of, name):
    """Each row of a batch is rounded to FP16 there, so an answer may part from plain decoding at a near tie.

    The answers are greedy, so that the logits show how near the tie was.
    """
    path = steady_file_of(name)
    options = {
        "sequences": 4,
        "shared_pages": 9,
        "prefill_rows": 0,
        "speculative": SpeculativeConfig(Decoder(open_gguf(path)), 12),
    }
    with load_drafted(path, "gpu", context=CONTEXT, **options) as (runner, speculator):
        engine = EngineLoop(
            runner,
            speculator,
            Reporter(),
            PrefixCache(runner.pages, runner.kv, 40, None, CheckpointPolicy(9, True)),
        )
        found = [answer for _ in range(2) for answer in finish(engine, answers(path, greedy=True))]
        assert engine.preemptions
    with load(path, "gpu", context=CONTEXT) as reference:
        for answer in found:
            assert len(answer.output_ids) == 36
            prompt = answer.token_ids[: answer.prompt_tokens]
            assert_greedy(reference, prompt, answer.output_ids, answer.logprobs, margin=0.03)


def test_a_recurrent_model_accepts_its_own_guesses(steady_file_of, alone):
    path = steady_file_of("qwen35")
    with load_drafted(path, context=CONTEXT, speculative=SpeculativeConfig("self", 16)) as (
        runner,
        speculator,
    ):
        (engine := EngineLoop(runner, speculator, Reporter())).complete(one := answers(path)[:1])
    assert_same(one, alone("qwen35")[:1])
    assert engine.decode.tokens > 3 * engine.decode.passes


def test_a_recurrent_model_resumes_from_the_nearest_saved_state(steady_file_of):
    path, text = steady_file_of("qwen35moe"), random_tokens(700)

    def answer(engine, prompt):
        return finish(engine, generations(path, [prompt], 5, 1024))[0]

    with (
        Runtime(Settings(model=str(path), context=1024, backend="cpu"), Reporter()).engine(
            InteractiveWorkload(2)
        ) as engine,
        load_drafted(path, context=1024) as (fresh, _),
    ):
        turn = answer(engine, text).token_ids
        for prompt, cached in (
            ([*turn, 5, 6], 704),  # all that it has read of the last turn
            ([*text[:-2], 5, 6], 692),
            ([*text[:660], 299], 636),
            ([*text[:300], 299], 188),
            ([*text[:300], 298], 300),  # where the last one parted
        ):
            assert (ours := answer(engine, prompt)).cached_tokens == cached
            EngineLoop(fresh, None, Reporter()).complete(
                expected := generations(path, [prompt], 5, 1024)
            )
            assert_same([ours], expected)


def test_states_outlive_a_restart_and_a_damaged_one_costs_only_time(steady_file_of, tmp_path):
    path, cache = steady_file_of("qwen35"), DiskCacheConfig(tmp_path, 16 * MIB)
    first, again = (cached_after_restart(path, cache) for _ in range(2))
    assert (first.cached_tokens, again.cached_tokens) == (0, len(PROMPTS[-1]) - 8)
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as db, db:
        db.execute(
            "UPDATE contents SET crc = 0 WHERE id IN (SELECT id FROM pages WHERE length(tokens) > 64)"
        )
    assert (damaged := cached_after_restart(path, cache)).cached_tokens == 0
    assert_same([again, damaged], [first, first])


def test_sequences_are_as_many_as_their_states_have_room_for(steady_file_of):
    def sequences(vram):
        runtime = Runtime(
            Settings(model=str(steady_file_of("qwen35")), context=256, vram=vram, backend="cpu"),
            Reporter(),
        )
        with runtime.planned(InteractiveWorkload(256)) as (_, plan, _):
            assert plan.vram_bytes <= plan.vram_budget and plan.is_resident
            return plan.capacity.sequences

    assert 1 < sequences("8MiB") < sequences("32MiB") < sequences("1GiB") == 256


@pytest.mark.parametrize("name", SHAPES)
def test_the_commands_and_the_python_api_agree(steady_file_of, name, tmp_path):
    path, common = steady_file_of(name), ["-t", 0, "-n", 8, "-c", 128]
    draft = "mtp" if SHAPES[name].with_mtp else "lookup"
    printed = json.loads(
        ntx("generate", "-m", path, "-p", "Hi", "--json", "--draft", draft, *common).stdout
    )
    with LLM(path, context=128, backend="cpu") as llm:
        chat = llm.chat(
            [{"role": "user", "content": "Hi"}], SamplingParams(temperature=0, max_tokens=8)
        )
    (tmp_path / "in.txt").write_text("Hi\nHo\n")
    ntx("batch", "-m", path, tmp_path / "in.txt", "-o", out := tmp_path / "out.jsonl", *common)
    assert printed["tokens"] == chat.tokens and chat.text == texts(out)[1]

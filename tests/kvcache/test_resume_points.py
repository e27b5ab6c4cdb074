"""A conversation keeps only a few windows, in memory and on disk, and its likely turns all hit."""

import random
import sqlite3
from contextlib import closing
from itertools import count, islice

import pytest

from ntx_gds.kvcache import disk_loader
from ntx_gds.kvcache.disk_cache import FILE_NAME, DiskCache, DiskCacheConfig
from ntx_gds.kvcache.residency import IdlePolicy
from ntx_gds.kvcache.state_checkpoints import CheckpointPolicy
from ntx_gds.report import Reporter
from ntx_gds.sizes import MIB
from tests.support.fake_engine import FakeEngine

WINDOWS = (8, 32, 32, 32)  # A regular point comes every 1,024 tokens.
_unused_tokens = count(100)


def new_text(length):
    return list(islice(_unused_tokens, length))


def make_engine(folder=None, spill_pages=0, windows=WINDOWS, policy=None):
    """Returns an engine in which every page costs weights."""
    disk_cache = DiskCache(DiskCacheConfig(folder, 64 * MIB), Reporter()) if folder else None
    return FakeEngine(
        max_seqs=1,
        shared_pages=2000,
        spill_pages=spill_pages,
        disk_cache=disk_cache,
        policy=policy,
        context=4096,
        budget=1024,
        windows=windows,
        idle_policy=IdlePolicy(free_pages=0),
    )


def answer(engine, prompt, max_tokens=2):
    request = engine.add(prompt, max_tokens)
    engine.finish()
    return request


def row_sizes(folder):
    with closing(sqlite3.connect(folder / FILE_NAME)) as database:
        return [size for (size,) in database.execute("SELECT length(data) FROM contents")]


@pytest.mark.parametrize("spill_pages", [0, 2000])
@pytest.mark.parametrize("drops_answers", [False, True])
def test_a_long_conversation_keeps_few_windows_and_every_turn_hits(spill_pages, drops_answers):
    engine = make_engine(spill_pages=spill_pages)
    history = new_text(200)
    for _ in range(14):
        request = answer(engine, history + new_text(150))
        assert request.cached_tokens >= len(history) - 1 or len(history) == 200
        history = request.token_ids[:-10] if drops_answers else request.token_ids
        answer(engine, new_text(5))  # Another request runs, so the conversation is idle.

    context_pages = len(history) // 16
    num_spilled = engine.prefix_cache._residency._num_spilled
    side_pages = 14 * (1 + len(WINDOWS))
    window_pages = engine.pool.num_taken + num_spilled - context_pages - side_pages
    assert window_pages < context_pages * len(WINDOWS) / 4


def test_windows_that_a_prompt_has_passed_are_not_copied():
    engine = make_engine(spill_pages=2000)
    answer(engine, new_text(1000))
    # The point at 488 tokens has three pages, and four more lie before the last window.
    assert 0 < engine.storage.calls["download"] <= (3 + 4) * len(WINDOWS)


def test_the_last_message_can_be_edited_after_its_answer_was_regenerated():
    engine = make_engine()
    history = []
    for _ in range(4):
        history = answer(engine, history + new_text(200)).token_ids
    prompt = history + new_text(300)
    for _ in range(3):
        answer(engine, prompt)
    assert answer(engine, history + new_text(300)).cached_tokens >= len(history) - 1


@pytest.mark.parametrize(("message_tokens", "first_hit"), [(40, 900), (300, 688), (700, 0)])
def test_conversations_share_a_system_prompt(message_tokens, first_hit):
    engine = make_engine(spill_pages=2000)
    system = new_text(900)
    hits = []
    for _ in range(3):
        request = answer(engine, system + new_text(message_tokens))
        hits.append(request.cached_tokens)
        for _ in range(4):
            request = answer(engine, request.token_ids + new_text(100))
    assert hits == [0, first_hit, 900]


def test_a_long_conversation_does_not_evict_the_checkpoint_in_its_system_prompt():
    engine = make_engine(policy=CheckpointPolicy(8, for_turns=True))
    system = new_text(900)
    request = answer(engine, system + new_text(300))
    for _ in range(6):
        request = answer(engine, request.token_ids + new_text(100))
    assert engine.prefill(system + new_text(300)) == 1200 - 512


def test_an_early_edit_resumes_at_a_regular_point():
    engine = make_engine()
    text = new_text(2000)
    answer(engine, text)
    assert engine.prefill(text[:1300] + new_text(5)) == 1024


@pytest.mark.parametrize("buffer_bytes", [1, 3000, MIB])
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_the_disk_has_the_same_points(tmp_path, monkeypatch, buffer_bytes, is_recurrent):
    monkeypatch.setattr(disk_loader, "READ_BUFFER_BYTES", buffer_bytes)
    policy = CheckpointPolicy(8, for_turns=True) if is_recurrent else None
    text = new_text(1000)
    with closing(make_engine(tmp_path, policy=policy)) as engine:
        answer(engine, text)
    assert row_sizes(tmp_path).count(engine.storage.page_bytes) > 50

    for length, hit in (1000, 992 if is_recurrent else 1000), (600, 488 if is_recurrent else 496):
        with closing(make_engine(tmp_path, policy=policy)) as engine:
            assert engine.prefill(text[:length] + new_text(1)) == hit


def test_a_saved_page_gets_its_windows_once_a_prompt_diverges_there(tmp_path):
    text = new_text(1000)
    hits = []
    for prompt in text, text[:300] + new_text(200), text[:300] + new_text(200):
        with closing(make_engine(tmp_path)) as engine:
            hits.append(engine.prefill(prompt))
    assert hits == [0, 0, 300]


def test_the_disk_supplies_only_the_window_that_memory_has_lost(tmp_path):
    with closing(make_engine(tmp_path)) as engine:
        first = answer(engine, new_text(300))
        second = answer(engine, first.token_ids + new_text(300))
        request = second
        for _ in range(3):
            request = answer(engine, request.token_ids + new_text(300))
        engine.prefix_cache.saver.flush()
        engine.prefix_cache.disk_cache.drain_for_exit()
        prompt = second.token_ids[:600] + new_text(5)
        answer(engine, request.token_ids + new_text(1))
        assert engine.prefix_cache.match_length(prompt) < 400
        assert engine.prefill(prompt) == 600


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_and_restarts_read_only_right_pages(tmp_path, monkeypatch, seed):
    """The fake model checks every KV entry that a pass reads."""
    rng = random.Random(seed)
    monkeypatch.setattr(disk_loader, "READ_BUFFER_BYTES", rng.choice([1, 2000]))
    texts = [new_text(1100)]
    for _ in range(3):
        with closing(make_engine(tmp_path, spill_pages=rng.choice([0, 9, 200]))) as engine:
            for _ in range(5):
                text = rng.choice(texts)
                length = rng.choice([len(text), rng.randrange(len(text))])
                texts.append(answer(engine, text[:length] + new_text(rng.randint(1, 99))).token_ids)
            engine.prefix_cache.clear()
            assert engine.pool.num_taken == 0

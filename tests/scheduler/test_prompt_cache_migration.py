"""A prompt cache of release 0.1.0 keeps the pages that provably belong to the model."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from ntx_gds.kvcache import disk_loader
from ntx_gds.kvcache.disk_cache import FILE_NAME, DiskCacheConfig
from ntx_gds.sizes import GIB
from tests.support.architectures import SHAPES
from tests.support.backends import GPU, load, random_tokens
from tests.support.legacy_cache import compute_pages, write_legacy
from tests.support.program import ROOT
from tests.support.requests import (
    answer_after_restart,
    assert_same_answers,
    engine_on,
    finish,
    make_requests,
    open_engine,
)
from tests.support.small_model import SIZES
from tests.support.tiny import write_tiny

PROMPT = random_tokens(60, seed=5)
FULLY_CACHED = len(PROMPT) - 1


@pytest.fixture
def cache(tmp_path):
    return DiskCacheConfig(tmp_path / "cache", GIB)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Gives a model of the same size as `small`, with other weights."""
    return write_tiny(tmp_path_factory.mktemp("other") / "small.gguf", layers=3, seed=1, **SIZES)


def write_honest(cache, path, prompt=PROMPT):
    write_legacy(cache.folder, path, prompt, compute_pages(prompt, {0: path}))


def cached_tokens(path, cache, prompt=PROMPT, **options):
    """Answers the prompt after a restart, and checks that the cache has not changed the answer."""
    request = answer_after_restart(path, cache, prompt, **options)
    assert_same_answers([request], [answer_after_restart(path, None, prompt, **options)])
    return request.cached_tokens


def query(cache, statement):
    with closing(sqlite3.connect(cache.folder / FILE_NAME)) as db:
        return db.execute(statement).fetchall()


def test_honest_pages_are_hits_and_are_checked_only_once(small, cache):
    write_honest(cache, small)
    legacy_keys = set(query(cache, "SELECT parent FROM pages"))
    for checked_tokens in (2 * 4, 0):
        with open_engine(small, cache) as engine:
            (request,) = finish(engine, make_requests(small, [PROMPT]))
        assert request.cached_tokens == FULLY_CACHED
        assert engine.prefill.tokens == checked_tokens + 1
    assert_same_answers([request], [answer_after_restart(small, None, PROMPT)])
    assert query(cache, "PRAGMA user_version") == [(2,)]
    assert legacy_keys.isdisjoint(query(cache, "SELECT parent FROM pages"))


def test_pages_are_kept_in_any_order_of_use(small, cache, monkeypatch):
    monkeypatch.setattr(disk_loader, "READ_BUFFER_BYTES", 1)
    branch = PROMPT[:21] + random_tokens(39, seed=6)
    write_honest(cache, small)
    write_honest(cache, small, branch)
    assert cached_tokens(small, cache, PROMPT[:18]) == 17
    with open_engine(small, cache) as engine:
        requests = finish(engine, make_requests(small, [branch, PROMPT]))
    assert [request.cached_tokens for request in requests] == [FULLY_CACHED] * 2


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("backend", ["cpu", GPU])
@pytest.mark.parametrize("name", SHAPES)
def test_every_architecture_without_a_recurrent_state_keeps_its_pages(
    steady_file_of, cache, name, backend, kv_type
):
    path = steady_file_of(name)
    pages = compute_pages(PROMPT, {0: path}, backend, kv_type)
    request = prefill_on(path, backend, cache, PROMPT, pages, kv_type)
    assert request.cached_tokens == (0 if "qwen35" in name else FULLY_CACHED)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek2"])
def test_the_kernels_recompute_scattered_positions_as_the_cpu_does(steady_file_of, cache, name):
    path = steady_file_of(name)
    pages = compute_pages(PROMPT, {0: path})
    assert prefill_on(path, "emulated", cache, PROMPT, pages).cached_tokens == FULLY_CACHED


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_the_tolerance_tells_rounding_from_another_quantisation(smol_q8, smol_q4km, cache, backend):
    prompt = random_tokens(40 if backend == "cpu" else 1500, vocabulary=40_000)
    honest = compute_pages(prompt, {0: smol_q8}, backend)
    assert prefill_on(smol_q8, backend, cache, prompt, honest).cached_tokens == len(prompt) - 1
    assert prefill_on(smol_q4km, backend, cache, prompt, honest).cached_tokens == 0


def prefill_on(path, backend, cache, prompt, legacy_pages, kv_type="f16"):
    """Writes the pages in format 1, and then runs the prompt. Returns the finished request."""
    context = len(prompt) + 1
    with load(path, backend, context=context, shared_pages=0, kv_type=kv_type) as runner:
        write_legacy(cache.folder, path, prompt, legacy_pages, runner.backend.name, kv_type)
        with engine_on(runner, cache) as engine:
            (request,) = finish(engine, make_requests(path, [prompt], 1, context))
    return request


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [(0, 60, 0), (0, 5, 0), (0, 16, 0), (16, 32, 16), (20, 40, 16), (47, 48, 32), (55, 60, 48)],
)
def test_a_page_that_other_weights_had_a_part_in_is_no_hit(
    small, other, cache, start, end, expected
):
    """A link that was pointed elsewhere during a load left such pages, and changed no timestamp."""
    weights_from = {0: small} | {start: other}
    if end < len(PROMPT):
        weights_from[end] = small
    write_legacy(cache.folder, small, PROMPT, compute_pages(PROMPT, weights_from))
    assert cached_tokens(small, cache) == expected
    assert cached_tokens(small, cache) == FULLY_CACHED


@pytest.mark.parametrize("source_is_used_first", [False, True])
def test_other_weights_in_the_middle_of_a_page_are_found(small, other, cache, source_is_used_first):
    source = PROMPT[:26] + random_tokens(10, seed=7)
    write_legacy(cache.folder, small, source, compute_pages(source, {0: small, 20: other}))
    mixed = compute_pages(PROMPT, {0: small, 20: other, 26: small})
    write_legacy(cache.folder, small, PROMPT, mixed)
    if source_is_used_first:
        assert cached_tokens(small, cache, source) == 16
    assert cached_tokens(small, cache) == (26 if source_is_used_first else 16)


def test_what_was_computed_on_top_of_a_failed_page_is_no_hit(small, other, cache):
    pages = compute_pages(PROMPT, {0: small})
    pages[1] = compute_pages(PROMPT, {0: other})[1]
    write_legacy(cache.folder, small, PROMPT, pages)
    assert cached_tokens(small, cache, PROMPT[:33]) == 16
    assert cached_tokens(small, cache) == 33


@pytest.mark.parametrize("used_since", [False, True])
def test_a_model_that_took_the_files_place_gets_none_of_its_pages(
    small, other, cache, tmp_path, used_since
):
    path = shutil.copy2(small, tmp_path / "model.gguf")
    write_honest(cache, path)
    shutil.copyfile(other, path)
    os.utime(path, ns=(0, small.stat().st_mtime_ns))
    if used_since:  # The old release has met the new file, and took the pages for its own.
        with closing(sqlite3.connect(cache.folder / FILE_NAME)) as db, db:
            db.execute("UPDATE pages SET used = ?", [path.stat().st_ctime_ns + 10**9])
    assert cached_tokens(path, cache) == 0


def test_a_file_that_has_changed_since_proves_nothing_however_slight_the_change(
    small, cache, tmp_path
):
    path = shutil.copy2(small, tmp_path / "model.gguf")
    write_honest(cache, path)
    shutil.copy2(small, path)
    assert cached_tokens(path, cache) == 0


def test_another_models_pages_wait_for_that_model(small, other, cache):
    write_honest(cache, small)
    write_honest(cache, other)
    assert cached_tokens(small, cache) == FULLY_CACHED
    assert cached_tokens(small, cache, kv_type="q8_0") == 0
    assert cached_tokens(other, cache) == FULLY_CACHED


def test_pages_are_hits_while_a_reader_holds_up_the_migration(small, cache):
    write_honest(cache, small)
    with closing(sqlite3.connect(cache.folder / FILE_NAME, isolation_level=None)) as db:
        db.execute("BEGIN")
        db.execute("SELECT count(*) FROM pages").fetchone()
        with open_engine(small, cache) as engine:
            (request,) = finish(engine, make_requests(small, [PROMPT]))
            db.execute("COMMIT")
    assert request.cached_tokens == FULLY_CACHED
    assert query(cache, "PRAGMA user_version") == [(2,)]


KILLED_MIGRATION = """
import os, signal, sys
from pathlib import Path
from ntx_gds.kvcache.page_file import PageFile

file = PageFile(Path(sys.argv[1]), 0)
file._db.execute("PRAGMA cache_size = 0")
file._db.set_trace_callback(lambda sql: sys.argv[2] in sql and os.kill(os.getpid(), signal.SIGKILL))
file.prepare_to_write()
"""


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["journal_mode", "CREATE TRIGGER", "COMMIT"])
def test_a_migration_that_is_killed_loses_nothing(small, cache, statement):
    write_honest(cache, small)
    command = [sys.executable, "-c", KILLED_MIGRATION, cache.folder / FILE_NAME, statement]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
    assert cached_tokens(small, cache) == FULLY_CACHED
    assert query(cache, "SELECT bytes FROM usage") == query(cache, "SELECT sum(bytes) FROM pages")

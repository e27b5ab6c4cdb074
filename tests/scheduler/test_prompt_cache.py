"""The prompt cache outlives a restart, and gives its pages only to the weights that made them."""

import os
import shutil
import sqlite3
import stat
from contextlib import closing, suppress
from functools import partial

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.kvcache import disk_cache
from ntx_gds.kvcache.disk_cache import FILE_NAME, DiskCacheConfig
from ntx_gds.scheduler.blocking_client import BlockingClient
from ntx_gds.sizes import MIB
from ntx_gds.weights.store import WeightStore
from tests.support.backends import half_resident, load, random_tokens
from tests.support.recorder import Recorder
from tests.support.requests import (
    CONTEXT,
    PROMPTS,
    answer_after_restart,
    assert_same_answers,
    engine_on,
    finish,
    make_requests,
    open_engine,
)
from tests.support.server import wait_until
from tests.support.small_model import SIZES
from tests.support.tiny import write_tiny

FULLY_CACHED = len(PROMPTS[-1]) - 1  # A prompt's last token is always computed.


def test_the_prompt_cache_outlives_a_restart_for_its_own_model_only(small, tmp_path):
    cache = DiskCacheConfig(tmp_path / "cache", MIB)
    first = answer_after_restart(small, cache)
    again = answer_after_restart(small, cache)
    assert_same_answers([again], [first])
    assert first.cached_tokens == 0
    assert again.cached_tokens == FULLY_CACHED

    diverging_prompt = [*PROMPTS[-1][:21], 299]
    assert answer_after_restart(small, cache, diverging_prompt).cached_tokens == 21
    assert answer_after_restart(small, cache, kv_type="q8_0").cached_tokens == 0
    other_model = write_tiny(tmp_path / "other.gguf", layers=3, seed=1, **SIZES)
    assert answer_after_restart(other_model, cache).cached_tokens == 0
    assert stat.S_IMODE((cache.folder / FILE_NAME).stat().st_mode) == 0o600


def test_the_prompt_cache_keeps_to_its_size_by_dropping_the_oldest(small, tmp_path):
    prompts = [random_tokens(60, seed) for seed in range(1, 9)]
    for max_bytes in (MIB, 300_000):
        cache = DiskCacheConfig(tmp_path, max_bytes)
        for prompt in prompts:
            answer_after_restart(small, cache, prompt)
            assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= max_bytes
    assert answer_after_restart(small, cache, prompts[-1]).cached_tokens == 59
    assert answer_after_restart(small, cache, prompts[0]).cached_tokens == 0


def test_a_damaged_prompt_cache_costs_only_time(small, tmp_path):
    cache = DiskCacheConfig(tmp_path, MIB)
    cache_file = tmp_path / FILE_NAME
    first = answer_after_restart(small, cache)

    with closing(sqlite3.connect(cache_file)) as db, db:
        db.execute("UPDATE contents SET data = zeroblob(length(data)) WHERE id = 2")
    again = answer_after_restart(small, cache)
    assert_same_answers([again], [first])
    assert again.cached_tokens == 16  # Only the page before the damaged one is used.
    assert answer_after_restart(small, cache).cached_tokens == FULLY_CACHED

    cache_file.write_bytes(b"not a database" * 999)
    reporter = Recorder()
    assert_same_answers([answer_after_restart(small, cache, reporter=reporter)], [first])
    assert reporter.text.count("The prompt cache") == 1

    with pytest.raises(NtxError, match="writable folder"):
        answer_after_restart(small, DiskCacheConfig(cache_file, MIB))


@pytest.fixture
def cache(tmp_path):
    return DiskCacheConfig(tmp_path / "cache", 16 * MIB)


@pytest.fixture(scope="module")
def twin(small, tmp_path_factory):
    """Gives a model with other weights, but the size and the modification time of `small`."""
    path = write_tiny(tmp_path_factory.mktemp("twin") / "small.gguf", layers=3, seed=1, **SIZES)
    os.utime(path, ns=(0, small.stat().st_mtime_ns))
    assert path.stat().st_size == small.stat().st_size
    return path


def cached_tokens(path, cache, prompt=PROMPTS[-1]):
    """Answers the prompt after a restart, and checks that the cache has not changed the answer."""
    request = answer_after_restart(path, cache, prompt)
    assert_same_answers([request], [answer_after_restart(path, None, prompt)])
    return request.cached_tokens


def test_an_idle_engine_saves_what_the_write_buffer_had_no_room_for(small, cache, monkeypatch):
    def count_pages():
        with (
            closing(sqlite3.connect(cache.folder / FILE_NAME)) as db,
            suppress(sqlite3.OperationalError),  # The table may not be there yet.
        ):
            return db.execute("SELECT count(*) FROM pages").fetchone()[0]
        return 0

    monkeypatch.setattr(disk_cache, "WRITE_BUFFER_BYTES", 1)
    with closing(BlockingClient(open_engine(small, cache))) as client:
        list(client.stream(make_requests(small, [random_tokens(80)], max_tokens=1)))
        wait_until(lambda: count_pages() == 5)
    assert cached_tokens(small, cache, random_tokens(80)) == 79


def test_a_clean_exit_saves_what_the_write_buffer_had_no_room_for(small, cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "WRITE_BUFFER_BYTES", 1)
    answer_after_restart(small, cache)
    assert cached_tokens(small, cache) == FULLY_CACHED


def test_a_path_that_is_pointed_elsewhere_during_the_load_poisons_nothing(
    small, twin, cache, tmp_path, monkeypatch
):
    link = tmp_path / "current.gguf"
    link.symlink_to(small)
    real_load = WeightStore.load

    def load_and_repoint(*arguments):
        real_load(*arguments)
        link.unlink()
        link.symlink_to(twin)

    with monkeypatch.context() as patch:
        patch.setattr(WeightStore, "load", load_and_repoint)
        during = answer_after_restart(link, cache)
    assert_same_answers([during], [answer_after_restart(small, None)])
    assert cached_tokens(link, cache) == 0
    assert cached_tokens(small, cache) == FULLY_CACHED


def test_a_twin_that_takes_the_files_place_between_runs_is_seen(small, twin, cache, tmp_path):
    path = shutil.copy2(small, tmp_path / "model.gguf")
    answer_after_restart(path, cache)
    shutil.copy2(twin, path)
    assert cached_tokens(path, cache) == 0
    shutil.copy2(small, path)
    assert cached_tokens(path, cache) == FULLY_CACHED


@pytest.mark.parametrize("tier", ["vram", "disk"])
def test_a_twin_that_is_copied_over_an_idle_model_is_never_mixed_in(
    small, twin, cache, tmp_path, tier
):
    path = shutil.copy2(small, tmp_path / "model.gguf")
    longer_prompt = PROMPTS[-1] + random_tokens(20, seed=3)
    options = {"weight_budget": half_resident, "ram": 0} if tier == "disk" else {}
    with (
        load(path, context=CONTEXT, shared_pages=0, **options) as runner,
        engine_on(runner, cache) as engine,
    ):
        assert bool(runner.plan.weight_bytes["disk"]) == (tier == "disk")
        finish(engine, make_requests(small, [PROMPTS[-1]]))
        shutil.copy2(twin, path)
        answer = partial(finish, engine, make_requests(small, [longer_prompt]))
        if tier == "disk":
            with pytest.raises(NtxError, match="changed"):
                answer()
        else:  # All its weights are in memory, so it goes on as the model that it loaded.
            assert_same_answers(answer(), [answer_after_restart(small, None, longer_prompt)])

    assert cached_tokens(path, cache, longer_prompt) == 0
    assert cached_tokens(small, cache, longer_prompt) >= FULLY_CACHED


@pytest.mark.parametrize("change", ["rename", "delete", "touch"])
def test_a_change_of_name_or_time_keeps_the_cache_useful(small, cache, tmp_path, change):
    path = shutil.copy2(small, tmp_path / "model.gguf")
    later_prompt = random_tokens(40, seed=4)
    answer_after_restart(path, cache)
    with open_engine(path, cache, ram="0") as engine:
        if change == "rename":
            path = path.rename(tmp_path / "renamed.gguf")
        elif change == "touch":
            path.touch()
        else:
            path.unlink()
            path = small
        earlier, _ = finish(engine, make_requests(small, [PROMPTS[-1], later_prompt]))
    assert earlier.cached_tokens == FULLY_CACHED
    assert cached_tokens(path, cache, later_prompt) == len(later_prompt) - 1

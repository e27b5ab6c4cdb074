"""KvikIO reads the file that was opened, and its global settings serve every open reader."""

from contextlib import ExitStack, closing
from itertools import product

import numpy as np
import pytest

from ntx_gds.backend.cuda.io import KvikioReader
from ntx_gds.io.reader import READ_THREADS
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.report import Reporter
from tests.support.backends import half_resident, load, make_backend, run
from tests.support.fake_kvikio import DEFAULTS, FakeKvikio
from tests.support.file_changes import mv_copy
from tests.support.tiny import write_tiny

ROUTES = ("gds", "direct", "buffered")
READ_BYTES = 1 << 18


@pytest.fixture
def kvikio(monkeypatch):
    fake = FakeKvikio()
    fake.install(monkeypatch)
    return fake


@pytest.fixture
def backend():
    with make_backend("cpu") as cpu:
        yield cpu


@pytest.fixture
def model(tmp_path):
    return write_tiny(tmp_path / "model.gguf")


@pytest.mark.parametrize(("first_route", "second_route"), list(product(ROUTES, ROUTES)))
def test_two_readers_keep_their_routes(kvikio, backend, model, first_route, second_route):
    shards = open_gguf(model).shards
    first_memory = backend.alloc(READ_BYTES)
    second_memory = backend.alloc(READ_BYTES)
    first = KvikioReader(shards, first_route, Reporter())
    second = KvikioReader(shards, second_route, Reporter())
    first.register(first_memory)
    second.register(second_memory)
    assert len(kvikio.registered) == [first_route, second_route].count("gds")

    first.start(model, 0, READ_BYTES, first_memory).wait()
    first.close()
    second.start(model, 0, READ_BYTES, second_memory).wait()
    pool_resets = kvikio.pool_resets
    second.close()

    assert kvikio.reads == [(first_route, 2 * READ_THREADS), (second_route, 2 * READ_THREADS)]
    assert pool_resets == 1
    assert kvikio.settings == DEFAULTS
    assert not kvikio.registered


def test_it_reads_the_file_that_was_opened(kvikio, backend, model, tmp_path):
    expected = model.read_bytes()[:READ_BYTES]
    file = open_gguf(model)
    mv_copy(write_tiny(tmp_path / "other.gguf", seed=1), model)
    memory = backend.alloc(READ_BYTES)
    with closing(KvikioReader(file.shards, "direct", Reporter())) as reader:
        reader.start(model, 0, READ_BYTES, memory).wait()
    assert backend.to_host(memory).tobytes() == expected


@pytest.mark.gpu
def test_closing_one_runner_leaves_kvikio_as_the_other_needs_it(larger):
    first_backend = make_backend("gpu")  # This skips the test if there is no GPU.
    import kvikio.defaults

    def settings():
        return {key: kvikio.defaults.get(key) for key in DEFAULTS}

    at_start = settings()
    first = load(larger, first_backend, weight_budget=half_resident, ram=0, io="buffered")
    with ExitStack() as first_cleanup:
        first_cleanup.enter_context(first)
        with load(larger, "gpu", weight_budget=half_resident, ram=0, io="direct") as second:
            expected = run(second, [1, 2, 3])
            while_both_are_open = settings()
            first_cleanup.close()
            assert settings() == while_both_are_open != at_start
            assert np.array_equal(run(second, [1, 2, 3]), expected)
    assert settings() == at_start

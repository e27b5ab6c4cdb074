"""Whatever happens to a model's file, the logits are those of the model that was opened."""

import os
import shutil
from contextlib import closing

import numpy as np
import pytest

from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import HostReader
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from tests.support.backends import GPU, half_resident, load, make_backend, random_tokens, run
from tests.support.file_changes import (
    HARMLESS,
    cp_p,
    let_clock_tick,
    mv_copy,
    open_files_in,
    overwrite,
)
from tests.support.program import ntx
from tests.support.tiny import write_tiny

TOKENS = random_tokens(5)


@pytest.fixture
def model(tmp_path):
    return write_tiny(tmp_path / "model.gguf", rope_freqs=True)


@pytest.fixture
def other(tmp_path):
    """Gives a model with the same header, and other weights."""
    return write_tiny(tmp_path / "other.gguf", rope_freqs=True, seed=1)


def write_streamable(path, backend, seed=0):
    """Writes a model that can stream. On a GPU, its units must exceed the smallest allocation."""
    sizes = {"layers": 12, "n_embd": 512, "n_ff": 2048} if backend == "gpu" else {}
    return write_tiny(path, rope_freqs=True, seed=seed, **sizes)


def streamed(path, backend="cpu", io="auto"):
    return load(path, backend, weight_budget=half_resident, ram=0, io=io)


def point_link(source, link):
    link.unlink()
    link.symlink_to(source)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("io", ["auto", "buffered"])
@pytest.mark.parametrize("swap", [point_link, mv_copy, lambda _, path: path.unlink()])
def test_a_path_that_is_swapped_while_loading(model, other, tmp_path, swap, io, backend):
    if backend == "cuda":
        with make_backend("gpu"):  # This skips the test if there is no GPU.
            pass
    link = tmp_path / "current.gguf"
    link.symlink_to(model)
    settings = Settings(model=str(link), context=32, ram="0", io=io, backend=backend)
    with Runtime(settings, Reporter()).runner() as (runner, _):
        expected = run(runner, TOKENS)

    runtime = Runtime(settings, Reporter())
    swap(other, link)
    with runtime.runner() as (runner, _):
        assert np.array_equal(run(runner, TOKENS), expected)
        assert runner.model.file.identity() == open_gguf(model).identity()


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_changes_to_names_and_times_do_no_harm_while_streaming(tmp_path, backend):
    model = write_streamable(tmp_path / "model.gguf", backend)
    same_model = shutil.copy(model, tmp_path / "same.gguf")
    with streamed(model, backend) as runner:
        expected = run(runner, TOKENS)
        cp_p(same_model, model)
        assert np.array_equal(run(runner, TOKENS), expected)
        for change in ("touch", "chmod", "link", "rename"):
            HARMLESS[change](model)
            assert np.array_equal(run(runner, TOKENS), expected)
        for name in (".link", ".renamed"):
            model.with_suffix(name).unlink()
        assert np.array_equal(run(runner, TOKENS), expected)


@pytest.mark.parametrize("backend", ["cpu", GPU])
@pytest.mark.parametrize("io", ["direct", "buffered"])
def test_cp_p_under_an_idle_runner_stops_its_next_pass(tmp_path, io, backend):
    model = write_streamable(tmp_path / "model.gguf", backend)
    with streamed(model, backend, io) as runner:
        other = write_streamable(tmp_path / "other.gguf", backend, seed=1)
        run(runner, TOKENS)
        cp_p(other, model)
        with pytest.raises(NtxError, match="model.gguf changed"):
            run(runner, TOKENS)


@pytest.mark.parametrize("share", [0.05, 0.5, 0.95])
@pytest.mark.parametrize("truncates", [True, False])
def test_a_copy_that_is_part_way_stops_the_pass(model, other, truncates, share):
    new_bytes = other.read_bytes()
    with streamed(model) as runner:
        run(runner, TOKENS)
        if truncates:
            os.truncate(model, 0)
        overwrite(model, 0, new_bytes[: int(share * len(new_bytes))])
        with pytest.raises(NtxError, match="model.gguf changed"):
            run(runner, TOKENS)


def test_closing_a_runtime_closes_its_model_mirror_and_drafter(model, other, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    mirror = shutil.copy(model, tmp_path / "mirror.gguf")
    settings = Settings(
        model=str(model), context=32, backend="cpu", mirrors=[mirror], draft=str(other)
    )
    with closing(Runtime(settings, Reporter())) as runtime:
        with runtime.runner() as (runner, _):
            run(runner, TOKENS)
        assert len(open_files_in(tmp_path)) == 3
    assert open_files_in(tmp_path) == []


def test_a_read_that_met_other_content_is_repeated_if_the_file_is_whole_again(model, other):
    model_bytes = model.read_bytes()
    out = host_array(1 << 20)
    with closing(HostReader(open_gguf(model).shards, "direct", Reporter())) as reader:
        let_clock_tick()
        overwrite(model, 0, other.read_bytes())
        read = reader.start(model, 0, out.nbytes, out)
        read.drain()
        overwrite(model, 0, model_bytes)
        read.wait()
    assert out.tobytes() == model_bytes[: out.nbytes]


def test_a_read_costs_one_fstat(model, monkeypatch):
    let_clock_tick()
    out = host_array(4 << 20)
    descriptors = []
    fstat = os.fstat
    with closing(HostReader(open_gguf(model).shards, "direct", Reporter())) as reader:
        monkeypatch.setattr(os, "fstat", lambda fd: descriptors.append(fd) or fstat(fd))
        reader.start(model, 0, out.nbytes, out).wait()
    assert len(descriptors) == 1


@pytest.mark.parametrize("replace", [cp_p, mv_copy])
def test_layers_are_measured_again_only_for_another_model(
    model, other, tmp_path, monkeypatch, replace
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    measured = []
    monkeypatch.setattr(Runtime, "_measure_layers", lambda _: measured.append(1) or [0.5] * 3)

    def count_after_planning():
        settings = Settings(model=str(model), context=32, backend="cpu", skip_layers=0.9)
        with Runtime(settings, Reporter()).planned():
            return len(measured)

    assert count_after_planning() == 1
    model.touch()
    assert count_after_planning() == 1
    replace(other, model)
    assert count_after_planning() == 2


@pytest.mark.slow
def test_the_prompt_cache_never_serves_a_swapped_models_pages(model, other, tmp_path):
    def answer(path, *flags):
        prompt = "Tell me about the rivers of Europe, and about the towns on their banks.\n"
        return ntx("chat", "-m", path, "-t", 0, "-n", 12, "-c", 256, *flags, stdin=prompt).stdout

    cache = ["--prompt-cache", tmp_path / "pages"]
    first_answer = answer(model, *cache)
    cp_p(other, model)
    assert answer(model, *cache) == answer(other) != first_answer

"""Copies of a model on other drives."""

import errno
import json
import os
import random
import shutil
import threading
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.io import reader as files
from ntx_gds.io.mirrored_reader import Copy, open_mirrored
from ntx_gds.io.reader import PIECE_BYTES, Reader
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from tests.support.backends import random_tokens, run
from tests.support.program import ntx
from tests.support.recorder import Recorder
from tests.support.tiny import write_tiny


@pytest.fixture
def drives(tmp_path, monkeypatch):
    """A split model, and two folders with copies."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "a").mkdir()
    model = write_tiny(tmp_path / "a" / "model.gguf", layers=6, shards=2)
    return model, [shutil.copytree(model.parent, tmp_path / name) for name in "bc"]


def streaming(model, mirrors, reporter=None):
    settings = Settings(
        model=str(model), context=32, vram="8MiB", ram="3MiB", backend="cpu", mirrors=mirrors
    )
    return Runtime(settings, reporter or Reporter()).runner()


def failing_reads(monkeypatch, *folders):
    fill = files._fill

    def maybe_fail(descriptor, *rest):
        if any(
            os.readlink(f"/proc/self/fd/{descriptor}").startswith(f"{folder}/")
            for folder in folders
        ):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return fill(descriptor, *rest)

    monkeypatch.setattr(files, "_fill", maybe_fail)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mirrors_change_no_logit_and_are_compared_once(drives, backend):
    model, (first, second) = drives
    budget = ["--vram", "8MiB", "--ram", 0] if backend == "cpu" else []
    command = (
        "generate",
        "-m",
        model,
        "-p",
        "x",
        "-n",
        4,
        "-t",
        0,
        "-c",
        64,
        "--draft",
        "none",
        "--json",
        *budget,
    )
    plain = json.loads(ntx(*command, backend=backend).stdout)
    for checks in 2, 0:
        result = ntx(*command, "--mirror", first, "--mirror", second / model.name, backend=backend)
        assert json.loads(result.stdout)["logprobs"] == plain["logprobs"]
        assert result.stderr.count("Checking") == checks


def test_a_copy_that_differs_anywhere_is_refused_even_after_it_matched(drives, tiny):
    model, (mirror, _) = drives
    with streaming(model, [mirror]):
        pass
    shard = max(mirror.iterdir())
    data = bytearray(shard.read_bytes())
    data[place := random.Random(0).randrange(len(data) // 2, len(data))] ^= 1
    shard.write_bytes(data)
    for path, cause in (
        (mirror, f"byte {place:,}"),
        (tiny, "in size"),
        (model, "already"),
        (mirror / "no", "a copy"),
    ):
        with pytest.raises(NtxError, match=cause), streaming(model, [path]):
            pass


@pytest.mark.parametrize("trouble", ["errors", "truncated"])
def test_a_failing_copy_is_dropped_and_the_last_one_stops_the_run(drives, monkeypatch, trouble):
    (model, mirrors), reporter = drives, Recorder()
    speeds = iter([1.0, 9.0, 1.0])
    monkeypatch.setattr("ntx_gds.weights.mirrors.disk_to_host_gb_s", lambda *_: next(speeds))
    with streaming(model, mirrors, reporter) as (runner, _):
        expected = run(runner, random_tokens(5))
        if trouble == "errors":
            failing_reads(monkeypatch, mirrors[0])
        else:
            for shard in mirrors[0].iterdir():
                os.truncate(shard, 100)
        for _ in range(2):
            assert np.array_equal(run(runner, random_tokens(5)), expected)
        assert (
            reporter.text.count("is dropped") == 1
            and str(mirrors[0]) in reporter.text.splitlines()[-1]
        )
        failing_reads(monkeypatch, model.parent, *mirrors)
        with pytest.raises(NtxError, match="no copy is left"):
            run(runner, [1], [2])


class Held(Reader):
    """Counts the bytes asked of each file, and delivers none until it is let go."""

    def __init__(self, paths):
        super().__init__(paths, "buffered", Reporter())
        self.go, self.asked = threading.Event(), []

    def _start_piece(self, path, offset, nbytes, out, at):
        self.asked.append((path.name, nbytes))
        return lambda: self.go.wait() and nbytes


def simulated_s(folder, rates, nbytes):
    paths = [folder / str(number) for number in range(len(rates))]
    for path in paths:
        path.write_bytes(b"x")
    inner, copies = (
        Held(dict.fromkeys(paths, 1)),
        [Copy({paths[0]: p}, r) for p, r in zip(paths, rates, strict=True)],
    )
    with closing(open_mirrored(lambda _: inner, {paths[0]: 1}, copies, Reporter())) as reader:
        read = reader.start(paths[0], 0, nbytes, None)
        inner.go.set()
        read.wait()
    totals = Counter()
    for name, size in inner.asked:
        totals[int(name)] += size
    assert totals.total() == nbytes
    return max(size / rates[number] / 1e9 for number, size in totals.items())


@pytest.mark.parametrize("pieces", [0.01, 1, 5, 24, 25, 26, 100])
def test_a_slow_third_drive_never_delays_a_read(tmp_path, pieces):
    nbytes = int(pieces * PIECE_BYTES)
    one, two, three = (
        simulated_s(tmp_path, [5.7, 5.0, 0.44][:count], nbytes) for count in (1, 2, 3)
    )
    assert three <= two <= one
    assert pieces < 100 or three < 1.02 * nbytes / 11.14e9

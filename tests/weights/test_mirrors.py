"""Mirrors are checked once, change no logit, and share the reads by the speed of their drives."""

import errno
import json
import os
import random
import shutil
import subprocess
import threading
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.io import reader as reader_module
from ntx_gds.io.mirrored_reader import MirrorCopy, open_mirrored
from ntx_gds.io.reader import PIECE_BYTES, Reader
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.modelfile.open_file import OpenFile
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from ntx_gds.weights.mirrors import checked_copies, open_mirrors
from tests.support.backends import random_tokens, run
from tests.support.file_changes import HARMLESS, cp_p, flip_bit, mv_copy
from tests.support.program import COMMAND, ROOT, ntx
from tests.support.recorder import Recorder
from tests.support.server import wait_until
from tests.support.tiny import write_tiny


@pytest.fixture
def drives(tmp_path, monkeypatch):
    """Gives a sharded model, and two folders with copies of it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "a").mkdir()
    model = write_tiny(tmp_path / "a" / "model.gguf", layers=6, shards=2)
    mirrors = [shutil.copytree(model.parent, tmp_path / name) for name in ("b", "c")]
    return model, mirrors


def load_streamed(model, mirrors, reporter=None):
    settings = Settings(
        model=str(model), context=32, vram="8MiB", ram="3MiB", backend="cpu", mirrors=mirrors
    )
    return Runtime(settings, reporter or Reporter()).runner()


def make_reads_fail(monkeypatch, *folders):
    real_fill = reader_module._pread_all

    def fill_or_fail(descriptor, *arguments):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if any(path.startswith(f"{folder}/") for folder in folders):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real_fill(descriptor, *arguments)

    monkeypatch.setattr(reader_module, "_pread_all", fill_or_fail)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mirrors_change_no_logit_and_are_compared_once(drives, backend):
    model, (first, second) = drives
    command = ["generate", "-m", model, "-p", "x", "-n", 4, "-t", 0, "-c", 64]
    command += ["--draft", "none", "--json"]
    if backend == "cpu":
        command += ["--vram", "8MiB", "--ram", 0]
    plain = json.loads(ntx(*command, backend=backend).stdout)

    command += ["--mirror", first, "--mirror", second / model.name]
    for expected_checks in (2, 0):
        result = ntx(*command, backend=backend)
        assert json.loads(result.stdout)["logprobs"] == plain["logprobs"]
        assert result.stderr.count("Checking") == expected_checks


def test_a_copy_that_differs_anywhere_is_refused_even_after_it_matched(drives, tiny):
    model, (mirror, _) = drives
    with load_streamed(model, [mirror]):
        pass
    last_shard = max(mirror.iterdir())
    data = bytearray(last_shard.read_bytes())
    offset = random.Random(0).randrange(len(data) // 2, len(data))
    data[offset] ^= 1
    last_shard.write_bytes(data)

    for path, cause in (
        (mirror, f"byte {offset:,}"),
        (tiny, "in size"),
        (model, "already"),
        (mirror / "no", "a copy"),
    ):
        with pytest.raises(NtxError, match=cause), load_streamed(model, [path]):
            pass


@pytest.mark.parametrize("failure", ["errors", "truncated"])
def test_a_failing_copy_is_dropped_and_the_last_one_stops_the_run(drives, monkeypatch, failure):
    model, mirrors = drives
    fastest_mirror = mirrors[0]
    speeds = iter([1.0, 9.0, 1.0])
    monkeypatch.setattr("ntx_gds.weights.mirrors.disk_to_host_gb_s", lambda *_: next(speeds))
    reporter = Recorder()
    with load_streamed(model, mirrors, reporter) as (runner, _):
        expected = run(runner, random_tokens(5))

        if failure == "errors":
            make_reads_fail(monkeypatch, fastest_mirror)
        else:
            for shard in fastest_mirror.iterdir():
                os.truncate(shard, 100)
        for _ in range(2):
            assert np.array_equal(run(runner, random_tokens(5)), expected)
        assert reporter.text.count("is dropped") == 1
        assert str(fastest_mirror) in reporter.text.splitlines()[-1]

        make_reads_fail(monkeypatch, model.parent, *mirrors)
        with pytest.raises(NtxError, match="no copy is left"):
            run(runner, [1], [2])


def count_comparisons(model, mirror):
    """Checks a mirror as a run does at its start. Returns how many times it was compared."""
    file = open_gguf(model)
    reporter = Recorder()
    checked_copies(file, open_mirrors(file, [mirror]), reporter)
    return len(reporter.bars)


def other_last_shard(tmp_path):
    """Returns the last shard of a model that has the same headers and other weights."""
    (tmp_path / "other").mkdir()
    write_tiny(tmp_path / "other" / "model.gguf", layers=6, shards=2, seed=1)
    return max((tmp_path / "other").iterdir())


def unsampled_offset(shard):
    """Returns the offset of a streamed weight that no sample of the last shard covers."""
    tensor = open_gguf(shard).tensors["blk.5.ffn_up.weight"]
    return tensor.offset + tensor.nbytes // 4


def make_first_mirror_fastest(monkeypatch):
    speeds = iter([1.0, 9.0])
    monkeypatch.setattr("ntx_gds.weights.mirrors.disk_to_host_gb_s", lambda *_: next(speeds))


@pytest.mark.parametrize("side", ["model", "mirror"])
@pytest.mark.parametrize("replace", [cp_p, mv_copy])
def test_a_swap_with_the_same_size_and_time_between_runs(drives, tmp_path, side, replace):
    model, (mirror, _) = drives
    assert count_comparisons(model, mirror) == 1
    assert count_comparisons(model, mirror) == 0
    folder = mirror if side == "mirror" else model.parent
    replace(other_last_shard(tmp_path), max(folder.iterdir()))
    with pytest.raises(NtxError, match="differs from"):
        count_comparisons(model, mirror)


def test_a_match_is_forgotten_when_the_ctime_changes(drives, tmp_path):
    model, (mirror, _) = drives
    shard = max(mirror.iterdir())
    count_comparisons(model, mirror)
    shard.touch()
    assert count_comparisons(model, mirror) == 1
    assert len(list((tmp_path / "cache" / "ntx-gds" / "mirrors").iterdir())) == 1

    offset = unsampled_offset(shard)
    flip_bit(shard, offset)
    with pytest.raises(NtxError, match=f"at byte {offset:,}"):
        count_comparisons(model, mirror)


@pytest.mark.parametrize("side", ["model", "mirror"])
def test_the_files_that_were_compared_are_the_ones_read(drives, tmp_path, monkeypatch, side):
    model, (mirror, _) = drives
    with load_streamed(model, []) as (runner, _):
        expected = run(runner, random_tokens(5))

    def compare_then_swap(*arguments):
        copies = checked_copies(*arguments)
        folder = mirror if side == "mirror" else model.parent
        mv_copy(other_last_shard(tmp_path), max(folder.iterdir()))
        return copies

    monkeypatch.setattr("ntx_gds.weights.mirrors.disk_to_host_gb_s", lambda *_: 1.0)
    monkeypatch.setattr("ntx_gds.runtime.checked_copies", compare_then_swap)
    reporter = Recorder()
    with load_streamed(model, [mirror], reporter) as (runner, _):
        for _ in range(2):
            assert np.array_equal(run(runner, random_tokens(5)), expected)
    assert "dropped" not in reporter.text


@pytest.mark.parametrize("change", HARMLESS)
def test_a_mirror_with_a_new_ctime_is_compared_and_then_read_again(drives, monkeypatch, change):
    model, (mirror, _) = drives
    make_first_mirror_fastest(monkeypatch)
    reporter = Recorder()
    with load_streamed(model, [mirror], reporter) as (runner, _):
        expected = run(runner, random_tokens(5))
        shard = max(mirror.iterdir())
        HARMLESS[change](shard)

        def is_compared():
            assert np.array_equal(run(runner, random_tokens(5)), expected)
            _, copy = runner.plan.mirrors
            return not copy.needs_comparing(model.with_name(shard.name))

        wait_until(is_compared)
        run(runner, [1])
        make_reads_fail(monkeypatch, model.parent)
        for _ in range(2):
            assert np.array_equal(run(runner, random_tokens(5)), expected)
    assert str(mirror) not in reporter.text


def test_a_mirror_that_changes_between_its_samples_in_a_run_is_dropped(drives, monkeypatch):
    model, (mirror, _) = drives
    make_first_mirror_fastest(monkeypatch)
    reporter = Recorder()
    shard = max(mirror.iterdir())
    offset = unsampled_offset(shard)
    with load_streamed(model, [mirror], reporter) as (runner, _):
        expected = run(runner, random_tokens(5))
        flip_bit(shard, offset + 3)  # This byte holds an exponent.
        for _ in range(2):
            assert np.array_equal(run(runner, random_tokens(5)), expected)
        wait_until(
            lambda: f"{shard} is dropped (it differs at byte {offset + 3:,})" in reporter.text
        )
        assert np.array_equal(run(runner, random_tokens(5)), expected)


def test_a_cache_folder_that_cannot_be_read_means_comparing_again(drives, monkeypatch, tmp_path):
    model, (mirror, _) = drives
    # Permissions do not stop root, but a name that is too long stops everyone.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ("x" * 300)))
    assert count_comparisons(model, mirror) == 1
    assert count_comparisons(model, mirror) == 1


@pytest.mark.slow
@pytest.mark.parametrize("limit", [6, 10, 14])
def test_too_few_descriptors_get_a_message(drives, limit):
    model, mirrors = drives
    command = [*COMMAND, "generate", "-m", model, "-p", "x", "-n", "1", "--backend", "cpu"]
    for mirror in mirrors:
        command += ["--mirror", mirror]
    result = subprocess.run(
        ["prlimit", f"--nofile={limit}", *command], capture_output=True, text=True, cwd=ROOT
    )
    assert result.returncode == 1
    assert "ulimit -n" in result.stderr
    assert "Traceback" not in result.stderr


class PausedReader(Reader):
    """Lists the pieces that are asked of each file, and delivers none until `resumed` is set."""

    def __init__(self, files):
        super().__init__(files, "buffered", Reporter())
        self.resumed = threading.Event()
        self.pieces = []

    def _start_piece(self, path, offset, nbytes, out, at):
        self.pieces.append((path, nbytes))

        def wait():
            self.resumed.wait()
            return nbytes

        return wait


def simulated_read_s(folder, drive_gb_s, nbytes):
    """Returns how long the busiest drive would take for its share of one read."""
    gb_s_of = {folder / str(index): gb_s for index, gb_s in enumerate(drive_gb_s)}
    for path in gb_s_of:
        path.write_bytes(b"x")
    original = folder / "0"
    files = {path: OpenFile(path) for path in gb_s_of}
    copies = [MirrorCopy({original: files[path]}, gb_s) for path, gb_s in gb_s_of.items()]
    paused_reader = PausedReader(files)
    reader = open_mirrored(lambda _: paused_reader, {original: files[original]}, copies, Reporter())
    with closing(reader):
        read = reader.start(original, 0, nbytes, None)
        paused_reader.resumed.set()
        read.wait()

    bytes_from = Counter()
    for path, piece_bytes in paused_reader.pieces:
        bytes_from[path] += piece_bytes
    assert bytes_from.total() == nbytes
    return max(drive_bytes / gb_s_of[path] / 1e9 for path, drive_bytes in bytes_from.items())


@pytest.mark.parametrize("num_pieces", [0.01, 1, 5, 24, 25, 26, 100])
def test_a_slow_third_drive_never_delays_a_read(tmp_path, num_pieces):
    nbytes = int(num_pieces * PIECE_BYTES)
    drive_gb_s = [5.7, 5.0, 0.44]
    one_drive_s = simulated_read_s(tmp_path, drive_gb_s[:1], nbytes)
    two_drives_s = simulated_read_s(tmp_path, drive_gb_s[:2], nbytes)
    three_drives_s = simulated_read_s(tmp_path, drive_gb_s, nbytes)
    assert three_drives_s <= two_drives_s <= one_drive_s
    if num_pieces >= 100:
        ideal_s = nbytes / sum(drive_gb_s) / 1e9
        assert three_drives_s < 1.02 * ideal_s

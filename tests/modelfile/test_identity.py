"""A model's identity follows its content, and an open model notices when that changes."""

import os
import random
import shutil

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import open_gguf
from tests.support.file_changes import (
    HARMLESS,
    cp_p,
    flip_bit,
    let_clock_tick,
    mv_copy,
    open_files_in,
)
from tests.support.tiny import write_tiny


@pytest.fixture
def path(tmp_path):
    return write_tiny(tmp_path / "model.gguf", layers=1)


@pytest.fixture
def other(tmp_path):
    """Gives a model with the same header, and other weights."""
    return write_tiny(tmp_path / "other.gguf", layers=1, seed=1)


@pytest.mark.parametrize("replace", [cp_p, mv_copy])
def test_a_model_with_the_same_size_and_time_has_another_identity(path, other, replace):
    identity = open_gguf(path).identity()
    replace(other, path)
    assert open_gguf(path).identity() != identity
    assert open_gguf(path).identity() == open_gguf(other).identity()


@pytest.mark.parametrize("change", HARMLESS)
def test_names_and_times_are_no_part_of_it(path, tmp_path, change):
    copy = shutil.copy(path, tmp_path / "copy.gguf")
    file = open_gguf(path)
    HARMLESS[change](path)
    assert file.identity() == open_gguf(copy).identity()
    file.check_unchanged()


def test_it_is_that_of_the_file_that_was_opened(path, other):
    expected = open_gguf(path).identity()
    moved_over = open_gguf(path)
    mv_copy(other, path)
    assert moved_over.identity() == expected


def test_a_file_that_is_overwritten_before_it_is_asked_has_none(path, other):
    file = open_gguf(path)
    cp_p(other, path)
    with pytest.raises(NtxError, match="model.gguf changed"):
        file.identity()


@pytest.mark.parametrize("seed", range(10))
def test_a_change_to_the_header_or_to_either_end_of_any_tensor_is_seen(tmp_path, seed):
    rng = random.Random(seed)
    file = open_gguf(write_tiny(tmp_path / "model.gguf", layers=1, shards=2))
    tensor = rng.choice(list(file.tensors.values()))
    offsets = [rng.randrange(100), tensor.offset, tensor.offset + tensor.nbytes - 1]
    flip_bit(tensor.path, offsets[seed % 3])
    for _ in range(2):
        with pytest.raises(NtxError, match=f"{tensor.path.name} changed"):
            file.check_unchanged()


def test_a_check_reads_nothing_until_the_ctime_changes(path, monkeypatch):
    let_clock_tick()
    file = open_gguf(path)
    offsets = []
    pread = os.pread

    def recording_pread(descriptor, nbytes, offset):
        offsets.append(offset)
        return pread(descriptor, nbytes, offset)

    monkeypatch.setattr(os, "pread", recording_pread)
    file.check_unchanged()
    assert offsets == []

    path.touch()
    let_clock_tick()
    for _ in range(3):
        file.check_unchanged()
    assert len(set(offsets)) == len(offsets) >= len(file.tensors)


def test_a_write_in_the_same_tick_as_the_opening_is_seen(path, monkeypatch):
    status = path.stat()
    with monkeypatch.context() as stopped_clock:
        stopped_clock.setattr(os, "fstat", lambda _: status)
        stopped_clock.setattr("time.time_ns", lambda: status.st_ctime_ns)
        file = open_gguf(path)
        flip_bit(path, status.st_size - 1)
        with pytest.raises(NtxError, match="changed"):
            file.check_unchanged()


def test_no_descriptor_outlives_its_model(tmp_path):
    path = write_tiny(tmp_path / "model.gguf", layers=1, shards=3)
    file = open_gguf(path)
    assert len(open_files_in(tmp_path)) == 3
    file.close()
    assert open_files_in(tmp_path) == []
    with pytest.raises(NtxError, match="has been closed"):
        file.check_unchanged()

    open_gguf(path)
    assert open_files_in(tmp_path) == []

    os.truncate(max(tmp_path.iterdir()), 1000)
    with pytest.raises(NtxError, match="cut short") as refusal:
        open_gguf(path)
    assert refusal.traceback  # Its frames are still alive.
    assert open_files_in(tmp_path) == []

"""Tests that a file is replaced whole or not at all."""

import errno
import os
import stat
from pathlib import Path

import pytest

from ntx_gds.atomic_write import atomic_write


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_old_file_stays_until_the_block_ends(path):
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
        assert Path(file.name).match("file.*.partial")
    assert contents(path.parent) == {"file": b"new"}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_block_leaves_only_the_old_file(path, error):
    with pytest.raises(error), atomic_write(path) as file:
        file.write(b"new")
        raise error
    assert contents(path.parent) == {"file": b"old"}


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_full_disk_leaves_only_the_old_file(path, monkeypatch, call):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, call, fail)
    with pytest.raises(OSError, match="No space"), atomic_write(path, fsync=True) as file:
        file.write(b"new")
    assert contents(path.parent) == {"file": b"old"}


@pytest.mark.parametrize("fsync", [False, True])
def test_fsync_comes_after_the_data_and_before_the_rename(path, monkeypatch, fsync):
    synced = []

    def record(descriptor):
        synced.append((os.fstat(descriptor).st_size, path.read_bytes()))

    monkeypatch.setattr(os, "fsync", record)
    with atomic_write(path, fsync=fsync) as file:
        file.write(b"longer")
    assert synced == ([(6, b"old")] if fsync else [])


@pytest.mark.parametrize(("options", "expected"), [({}, 0o640), ({"mode": 0o600}, 0o600)])
def test_the_mode_holds_from_the_start_and_obeys_the_umask(path, options, expected):
    umask = os.umask(0o027)
    try:
        with atomic_write(path, **options) as file:
            assert stat.S_IMODE(os.stat(file.name).st_mode) == expected
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == expected


def test_the_block_may_write_by_name(path):
    with atomic_write(path, fsync=True) as file:
        Path(file.name).write_bytes(b"by name")
    assert contents(path.parent) == {"file": b"by name"}


def test_two_writers_do_not_mix_and_the_last_to_finish_wins(path):
    with atomic_write(path) as first, atomic_write(path) as second:
        first.write(b"first")
        second.write(b"second")
    assert contents(path.parent) == {"file": b"first"}


def test_a_symbolic_link_is_replaced_and_its_target_kept(path):
    link = path.with_name("link")
    link.symlink_to(path)
    with atomic_write(link) as file:
        file.write(b"new")
    assert contents(path.parent) == {"file": b"old", "link": b"new"}


def test_a_temporary_path_that_is_taken_is_left_alone(path):
    partial = path.with_name("taken")
    partial.write_bytes(b"other")
    with pytest.raises(FileExistsError), atomic_write(path, partial=partial):
        pass
    assert contents(path.parent) == {"file": b"old", "taken": b"other"}

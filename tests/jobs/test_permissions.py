"""Checks that no file of a job is more readable than its input."""

import os
import stat
import struct

import pytest

from tests.support.batch_jobs import batch_in_process as batch
from tests.support.batch_jobs import write_lines


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def source(tmp_path):
    """Its second line needs a larger context."""
    return write_lines(tmp_path / "in.txt", ["Hello", "x" * 300])


def run(model, source, *flags, status=3):
    """Runs the job. Returns the modes of the files beside its input."""
    batch(model, source, source.with_name("out"), "-n", 2, *flags, status=status)
    written = [path for path in source.parent.iterdir() if path != source]
    assert len(written) == 2
    return {stat.S_IMODE(path.stat().st_mode) for path in written}


@pytest.mark.parametrize(
    ("input_mode", "mode"), [(0o600, 0o600), (0o640, 0o640), (0o444, 0o644), (0o777, 0o644)]
)
def test_new_files_follow_the_input_and_the_umask(model, source, input_mode, mode):
    source.chmod(input_mode)
    assert run(model, source) == {mode}


@pytest.mark.parametrize(("input_mode", "mode"), [(0o640, 0o600), (0o604, 0o600), (0o644, 0o644)])
def test_another_group_gets_only_what_everybody_has(model, source, input_mode, mode):
    groups = [12345] if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("this user is in only one group")
    os.chown(source, -1, min(groups))
    source.chmod(input_mode)
    assert run(model, source) == {mode}


def test_an_access_control_list_counts_as_private(model, source):
    """This is `setfacl -m u:12345:r` on mode 600, after which the mode shows as 640."""
    entries = [(0x01, 6, -1), (0x02, 4, 12345), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(source, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("this filesystem has no access control lists")
    assert run(model, source) == {0o600}


def test_a_resume_narrows_what_is_there(model, source):
    assert run(model, source) == {0o644}
    source.chmod(0o600)
    assert run(model, source) == {0o600}


def test_temporary_files_are_private_from_the_start(model, source, monkeypatch):
    source.chmod(0o600)
    modes = []
    real_open = os.open

    def recording_open(path, flags, *arguments, **options):
        descriptor = real_open(path, flags, *arguments, **options)
        if flags & os.O_CREAT and str(path).startswith(str(source.parent)):
            modes.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return descriptor

    monkeypatch.setattr(os, "open", recording_open)
    run(model, source)
    assert run(model, source, "-c", 512, status=0) == {0o600}
    assert modes == [0o600] * 5  # Each run opens OUT and writes a record, and one rewrites OUT.

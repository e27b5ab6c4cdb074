"""Tests reads that fail, files that change, and mirrors."""

import errno
import os
from collections import Counter

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.io import mirrored_reader
from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.modelfile.open_file import FileChangedError
from ntx_gds.native.read_queue import CommandKind as Kind
from ntx_gds.weights.disk.reader import ExpertReader
from ntx_gds.weights.disk.tuner import ReadShape
from tests.support.file_changes import HARMLESS, flip_bit, overwrite
from tests.weights.disk.rig import EXTENT_BYTES, FIRST_GUESS, POISON, wait_until


def is_on_mirror(call):
    return call.path.parent.name == "mirror0"


def mirror_path(rig):
    return rig.copies[1].files[rig.paths[0]].path


@pytest.fixture
def incidents(monkeypatch):
    """Lists the drive of each piece for which the reader calls into Python."""
    drives = []
    judge = ExpertReader._judge

    def spy(reader, incident):
        drives.append(incident.drive)
        return judge(reader, incident)

    monkeypatch.setattr(ExpertReader, "_judge", spy)
    return drives


def test_partial_and_interrupted_reads_resume_without_python(faults, incidents, make_rig):
    rig = make_rig()
    faults.partial_share = 0.9
    interruptions = iter(range(5))
    faults.fail(lambda call: next(interruptions, None) is not None, errno.EINTR)
    rig.run_pass()
    assert len(faults.calls) > 2 * sum(map(len, rig.experts))
    assert not incidents


@pytest.mark.parametrize(
    ("fault", "reason"), [("fail", "Input/output error"), ("cut_short", "got 0 bytes of 32768")]
)
def test_a_failed_read_names_its_file_and_ends_all_later_reads(faults, make_rig, fault, reason):
    rig = make_rig()
    getattr(faults, fault)(lambda call: call.path == rig.paths[1])
    message = f"Reading {rig.paths[1]} failed: {reason}. Check the drive"
    with pytest.raises(NtxError, match=message):
        rig.run_pass([0, 1])

    faults.calls.clear()
    with pytest.raises(NtxError, match=message):
        rig.run_pass([0])
    with pytest.raises(NtxError, match=message):
        rig.reader.settle()
    assert not faults.calls
    assert not rig.queue_memory.any()


def test_after_a_failure_a_read_still_waits_for_its_pieces_in_flight(faults, make_rig):
    rig = make_rig()
    rig.reader.force_shape(ReadShape(EXTENT_BYTES, 2))
    faults.fail(lambda call: rig.slot_of(call) == 1)
    rig.reader.begin_pass()
    with faults.stalled(lambda call: rig.slot_of(call) == 0):
        rig.write(Kind.GUESS_TO_RAM, FIRST_GUESS, expert=2, slot=5)
        rig.post_reads([0, 3, 6])
        rig.wait_for(1, 2, FIRST_GUESS)
        assert not rig.queue.ended[0]
    rig.wait_for(0)
    assert (rig.slots[2:] == POISON).all()


@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_costs_one_repeat(incidents, make_rig, change):
    rig = make_rig()
    HARMLESS[change](rig.paths[0])
    rig.run_pass([0])
    rig.run_pass()
    assert len(incidents) == 1
    assert rig.reader.totals().nbytes == rig.expert_bytes([0]) + rig.expert_bytes()


def test_a_file_that_is_touched_during_every_read_is_still_read(faults, make_rig):
    rig = make_rig()
    faults.before_read = lambda call: os.utime(call.path)
    rig.run_pass([0])
    assert len(faults.calls) == 4


@pytest.mark.parametrize("is_truncated", [False, True])
def test_a_read_that_met_a_copy_being_written_is_repeated(
    faults, make_rig, monkeypatch, is_truncated
):
    rig = make_rig()
    path = rig.paths[0]
    content = path.read_bytes()
    judge = rig.reader._recover

    def finish_copy(incident):
        overwrite(path, 0, content)
        return judge(incident)

    monkeypatch.setattr(rig.reader, "_recover", finish_copy)
    path.write_bytes(b"" if is_truncated else bytes(len(content)))
    rig.run_pass([3])
    assert len(faults.calls) == 2


@pytest.mark.parametrize("rates", [(), (1.0, 100.0)])
@pytest.mark.parametrize("experts", [[], [3]])
@pytest.mark.parametrize(
    "change", [lambda path: flip_bit(path, 9), lambda path: os.truncate(path, ALIGNMENT)]
)
def test_a_change_of_the_original_fails_the_pass(make_rig, change, experts, rates):
    rig = make_rig(rates=rates)
    change(rig.paths[0])
    with pytest.raises(FileChangedError, match=str(rig.paths[0])):
        rig.run_pass(experts)


def test_each_drive_gets_the_pieces_that_it_would_finish_first(faults, make_rig):
    rig = make_rig(rates=(1.0, 3.0, 0.01))
    rig.reader.force_shape(ReadShape(ALIGNMENT, 32))
    rig.reader.begin_pass()
    rig.post_reads([1, 4])
    rig.wait_for(0, 1)
    assert Counter(map(is_on_mirror, faults.calls)) == {False: 8, True: 24}
    assert not any(call.path.parent.name == "mirror1" for call in faults.calls)


@pytest.mark.parametrize(("slow_gb_s", "num_slow_pieces"), [(0.01, 0), (0.11, 2), (1.0, 4)])
def test_a_slow_drive_gets_only_what_it_reads_in_time(faults, make_rig, slow_gb_s, num_slow_pieces):
    rig = make_rig(rates=(1.0, slow_gb_s))
    rig.reader.force_shape(ReadShape(ALIGNMENT, 4))
    with faults.stalled():
        rig.post_reads([2])
        rig.reader.end_pass()
        faults.wait_until_stalled(4 + num_slow_pieces)
        assert sum(map(is_on_mirror, faults.calls)) == num_slow_pieces


@pytest.mark.parametrize("fault", ["fail", "cut_short"])
@pytest.mark.parametrize("is_mirror_first", [False, True])
def test_a_failing_copy_is_dropped_and_the_last_one_fails_the_pass(
    faults, make_rig, fault, is_mirror_first
):
    rig = make_rig(rates=(1.0, 1.0))
    getattr(faults, fault)(lambda call: is_on_mirror(call) == is_mirror_first)
    rig.run_pass()
    faults.calls.clear()
    rig.run_pass()
    assert {is_on_mirror(call) for call in faults.calls} == {not is_mirror_first}
    assert rig.reporter.text.count("is dropped") == 1

    getattr(faults, fault)()
    with pytest.raises(NtxError, match=f"Reading {rig.paths[0]} failed: no copy is left"):
        rig.run_pass([0])


@pytest.mark.parametrize("offset", [9, 3 * EXTENT_BYTES + 9])  # Only the first is in a sample.
def test_a_mirror_that_changes_is_dropped_before_its_bytes_are_used(faults, make_rig, offset):
    rig = make_rig(rates=(1.0, 100.0))
    flip_bit(mirror_path(rig), offset)
    rig.run_pass([0, 3])
    wait_until(lambda: rig.reporter.text)
    faults.calls.clear()
    rig.run_pass()
    assert not any(map(is_on_mirror, faults.calls))
    assert rig.reporter.text.count(f"The copy {mirror_path(rig)} is dropped") == 1


def test_a_touched_mirror_is_withdrawn_compared_and_taken_back(
    faults, incidents, make_rig, monkeypatch
):
    rig = make_rig(rates=(1.0, 100.0))
    may_compare = []
    compare_files = mirrored_reader.compare_files

    def held_comparison(*files):
        wait_until(lambda: may_compare)
        return compare_files(*files)

    def reads_mirror():
        faults.calls.clear()
        rig.run_pass([0])
        return any(map(is_on_mirror, faults.calls))

    monkeypatch.setattr(mirrored_reader, "compare_files", held_comparison)
    HARMLESS["touch"](mirror_path(rig))
    assert reads_mirror()
    assert not reads_mirror()
    may_compare.append(True)
    wait_until(reads_mirror)

    incidents.clear()
    assert reads_mirror()
    assert not incidents
    assert not rig.reporter.text

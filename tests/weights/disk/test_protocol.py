"""Tests the reader against kernels/disk/read_queue.h, with Python in the GPU's place."""

import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.io.sysfs import read_text
from ntx_gds.native.read_queue import QUEUE_COMMANDS
from ntx_gds.native.read_queue import CommandKind as Kind
from ntx_gds.weights.disk.tuner import FIRST_SHAPE, ReadShape
from tests.support.file_changes import open_files_in
from tests.support.read_faults import ReadFaults
from tests.weights.disk.rig import (
    EXTENT_BYTES,
    FIRST_GUESS,
    NUM_EXPERTS,
    NUM_SLOTS,
    POISON,
    wait_until,
)


def threads_named(name):
    tasks = Path("/proc/self/task").iterdir()
    return {int(task.name) for task in tasks if read_text(task / "comm") == name}


@pytest.mark.parametrize("io_path", ["direct", "buffered"])
@pytest.mark.parametrize("kind", [Kind.READ_TO_RAM, Kind.READ_TO_VRAM])
@pytest.mark.parametrize("shape", [None, ReadShape(ALIGNMENT, 32), ReadShape(3 * ALIGNMENT, 1)])
def test_experts_land_whole(make_rig, io_path, kind, shape):
    rig = make_rig(io_path=io_path)
    rig.reader.force_shape(shape)
    rig.run_pass(kind=kind)
    totals = rig.reader.totals()
    assert totals.nbytes == rig.expert_bytes()
    assert 0 < totals.urgent_s <= totals.busy_s
    assert rig.reader.shapes == [shape or FIRST_SHAPE]


def test_the_ring_of_commands_wraps(make_rig):
    rig = make_rig(io_path="buffered")
    while rig.queue.posted < 2 * QUEUE_COMMANDS:
        rig.run_pass()
    assert rig.reader.totals().nbytes == rig.queue.posted // NUM_EXPERTS * rig.expert_bytes()


def test_an_extent_is_cut_into_equal_pieces(faults, make_rig):
    rig = make_rig()
    rig.reader.force_shape(ReadShape(7 * ALIGNMENT, 4))
    rig.run_pass([0])
    assert [call.nbytes for call in faults.calls] == [EXTENT_BYTES // 2] * 2


def test_urgent_reads_start_in_posted_order_and_before_guesses(faults, make_rig):
    rig = make_rig()
    rig.reader.force_shape(ReadShape(EXTENT_BYTES, 1))
    rig.reader.begin_pass()
    rig.write(Kind.GUESS_TO_RAM, FIRST_GUESS, expert=0, slot=0)
    rig.write(Kind.GUESS_TO_RAM, FIRST_GUESS + 1, expert=3, slot=1)
    rig.write(Kind.READ_TO_RAM, 7, expert=1, slot=2)
    rig.write(Kind.HURRY, FIRST_GUESS + 1)
    rig.write(Kind.READ_TO_VRAM, 0, expert=2, slot=3)
    rig.post()
    rig.wait_for(FIRST_GUESS)
    assert [rig.slot_of(call) for call in faults.calls] == [2, 2, 1, 3, 3, 3, 0]


def test_urgent_reads_fill_the_depth_across_experts(faults, make_rig):
    rig = make_rig()
    rig.reader.force_shape(ReadShape(EXTENT_BYTES, 4))
    rig.reader.begin_pass()
    with faults.stalled():
        rig.post_reads([2, 5, 8])
        faults.wait_until_stalled(4)
        assert sorted(map(rig.slot_of, faults.calls)) == [0, 0, 0, 1]
    rig.wait_for(0, 1, 2)


def test_guesses_leave_half_the_depth_to_urgent_reads(faults, make_rig):
    rig = make_rig()
    rig.reader.force_shape(ReadShape(ALIGNMENT, 8))
    rig.reader.begin_pass()
    with faults.stalled(lambda call: rig.slot_of(call) == 5):
        rig.write(Kind.GUESS_TO_RAM, FIRST_GUESS, expert=2, slot=5)
        rig.post()
        faults.wait_until_stalled(4)
        assert rig.reader.totals().urgent_s == 0
        rig.run_pass([1])
        assert sum(rig.slot_of(call) == 5 for call in faults.calls) == 4
    rig.wait_for(FIRST_GUESS)  # It goes on between passes.
    assert rig.holds(5, 2)


def test_guesses_that_were_announced_start_while_an_urgent_read_is_open(faults, make_rig):
    rig = make_rig()
    rig.reader.begin_pass()
    with faults.stalled(lambda call: rig.slot_of(call) == 0):
        rig.write(Kind.READ_TO_RAM, 0, expert=0, slot=0)
        rig.write(Kind.MORE_FOLLOW, 0)
        rig.post()
        faults.wait_until_stalled(1)
        rig.write(Kind.GUESS_TO_RAM, FIRST_GUESS, expert=2, slot=5)
        rig.post()
        rig.wait_for(FIRST_GUESS)
        assert not rig.queue.ended[0]
    rig.wait_for(0)
    assert rig.holds(0, 0)
    assert rig.holds(5, 2)


def test_a_dropped_guess_ends_only_after_its_pieces_in_flight(faults, make_rig):
    rig = make_rig()
    rig.reader.force_shape(ReadShape(ALIGNMENT, 4))
    rig.reader.begin_pass()
    with faults.stalled():
        rig.write(Kind.GUESS_TO_RAM, FIRST_GUESS, expert=2, slot=0)
        rig.write(Kind.GUESS_TO_RAM, FIRST_GUESS + 1, expert=2, slot=1)
        rig.post()
        faults.wait_until_stalled(2)
        rig.write(Kind.DROP, FIRST_GUESS)
        rig.write(Kind.DROP, FIRST_GUESS + 1)
        rig.post()
        rig.wait_for(FIRST_GUESS + 1)
        assert not rig.queue.ended[FIRST_GUESS]
    rig.wait_for(FIRST_GUESS)
    assert len(faults.calls) == 2


@pytest.mark.parametrize("kind", [Kind.HURRY, Kind.DROP])
def test_a_command_for_a_read_that_has_ended_spares_the_tickets_next_read(make_rig, kind):
    rig = make_rig()
    rig.reader.begin_pass()
    rig.write(Kind.GUESS_TO_RAM, FIRST_GUESS, expert=1, slot=0)
    rig.post()
    rig.wait_for(FIRST_GUESS)
    rig.write(kind, FIRST_GUESS)
    rig.write(Kind.GUESS_TO_RAM, FIRST_GUESS, expert=2, slot=1)
    rig.post()
    rig.wait_for(FIRST_GUESS)
    assert rig.holds(1, 2)
    assert rig.reader.totals().urgent_s == 0


def test_a_stalled_stream_is_released_once_the_urgent_reads_have_ended(faults, make_rig):
    rig = make_rig()
    rig.reader.begin_pass()
    with faults.stalled(lambda call: rig.slot_of(call) == 1):
        rig.post_reads([1, 2])
        rig.queue.stalled = 1
        rig.wait_for(0)
        faults.wait_until_stalled(3)
        assert rig.queue.stalled
    wait_until(lambda: not rig.queue.stalled)
    assert rig.holds(1, 2)

    rig.queue.stalled = 1  # A kernel may give up just as its last read ends.
    wait_until(lambda: not rig.queue.stalled)


def test_settling_waits_for_pieces_in_flight_and_restarts_the_queue(faults, make_rig):
    rig = make_rig()
    rig.reader.force_shape(ReadShape(ALIGNMENT, 4))
    with faults.stalled():
        rig.write(Kind.GUESS_TO_RAM, FIRST_GUESS, expert=2, slot=0)
        rig.write(Kind.GUESS_TO_RAM, FIRST_GUESS + 1, expert=2, slot=1)
        rig.post()
        rig.reader.end_pass()  # This takes the commands that the poller has not.
        faults.wait_until_stalled(2)
        settling = threading.Thread(target=rig.reader.settle)
        settling.start()
        rig.wait_for(FIRST_GUESS + 1)
        assert settling.is_alive()
    settling.join()
    assert len(faults.calls) == 2
    assert not rig.queue_memory.any()
    rig.run_pass()


@pytest.mark.parametrize(
    ("kind", "expert"), [(Kind.READ_TO_RAM, NUM_EXPERTS), (Kind.READ_TO_VRAM, 0)]
)
def test_a_read_that_cannot_be_served_ends_and_fails_the_pass(make_rig, kind, expert):
    rig = make_rig(open_route=lambda pool: None)
    with pytest.raises(RuntimeError, match="invalid read command"):
        rig.run_pass([expert], kind)


@pytest.mark.parametrize("shape", [ReadShape(ALIGNMENT - 1, 4), ReadShape(ALIGNMENT, 0)])
def test_a_shape_that_cannot_be_read_is_refused(make_rig, shape):
    with pytest.raises(ValueError, match="a depth from 1 to 32"):
        make_rig().reader.force_shape(shape)


def test_only_the_poller_is_held_to_its_cpus(make_rig):
    cpus = os.sched_getaffinity(0)
    others = threads_named("ntx-poller") | threads_named("ntx-read")
    make_rig(poller_cpus=[max(cpus)])
    (poller,) = threads_named("ntx-poller") - others
    assert os.sched_getaffinity(poller) == {max(cpus)}
    readers = threads_named("ntx-read") - others
    assert [os.sched_getaffinity(thread) for thread in readers] == [cpus] * 32


def test_closing_waits_for_pieces_in_flight_and_ends_every_read(faults, make_rig, tmp_path):
    rig = make_rig()
    rig.reader.force_shape(ReadShape(ALIGNMENT, 2))
    rig.reader.begin_pass()
    with faults.stalled():
        rig.post_reads([2, 5])
        rig.queue.stalled = 1
        faults.wait_until_stalled(2)
        closing = threading.Thread(target=rig.reader.close)
        closing.start()
        rig.wait_for(1)
        assert closing.is_alive()
    closing.join()
    assert rig.queue.ended[0]
    assert not rig.queue.stalled
    assert rig.reader.totals().nbytes == 2 * ALIGNMENT
    assert len(open_files_in(tmp_path)) == len(rig.files)
    with pytest.raises(NtxError, match="closed"):
        rig.reader.begin_pass()


def test_the_interpreter_can_exit_in_the_middle_of_a_pass(tmp_path):
    script = f"""
import pathlib, pytest
from tests.support.read_faults import ReadFaults
from tests.weights.disk.rig import Rig, wait_until
faults = ReadFaults(pytest.MonkeyPatch(), max_delay_s=0.2)
rig = Rig(pathlib.Path({str(tmp_path)!r}))
rig.reader.begin_pass()
rig.post_reads(range(12))
wait_until(lambda: faults.calls)
"""
    root = Path(__file__).parents[3]
    process = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")


class RandomGpu:
    """Posts layers of random commands, and poisons each slot as soon as its read has ended."""

    def __init__(self, rig, seed):
        self.rig = rig
        self.random = random.Random(seed)
        self.free_slots = list(range(NUM_SLOTS))
        self.reads = {}  # ticket: (expert, slot)
        self.dropped = set()
        self.num_checked = 0

    def run_layer(self):
        urgent = []
        for ticket in sorted(self.reads.keys() - self.dropped):
            kind = self.random.choice([Kind.HURRY, Kind.DROP, None])
            if kind == Kind.HURRY:
                urgent.append(ticket)
            elif kind == Kind.DROP:
                self.dropped.add(ticket)
            if kind:
                self.rig.write(kind, ticket)
        for ticket in range(self.random.randrange(5)):
            self._start(self.random.choice([Kind.READ_TO_RAM, Kind.READ_TO_VRAM]), ticket)
            urgent.append(ticket)
        for ticket in self.random.sample(range(FIRST_GUESS, FIRST_GUESS + 8), 3):
            if ticket not in self.reads:
                self._start(Kind.GUESS_TO_RAM, ticket)
        self.rig.post()

        if self.random.random() < 0.3:
            self.rig.queue.stalled = 1
            wait_until(lambda: not self.rig.queue.stalled)
            assert all(self.rig.queue.ended[ticket] for ticket in urgent)
        wait_until(lambda: self._collect().isdisjoint(urgent))

    def settle(self):
        self.rig.reader.settle()
        self.dropped.update(self.reads)
        for ticket in list(self.reads):
            self._free(ticket)

    def check_free_slots(self):
        assert (self.rig.slots[self.free_slots] == POISON).all()

    def _start(self, kind, ticket):
        self.check_free_slots()
        self.reads[ticket] = (self.random.randrange(NUM_EXPERTS), self.free_slots.pop(0))
        self.rig.write(kind, ticket, *self.reads[ticket])

    def _collect(self):
        """Frees the reads that have ended, and returns the tickets of the others."""
        for ticket in list(self.reads):
            if self.rig.queue.ended[ticket]:
                self._free(ticket)
        return set(self.reads)

    def _free(self, ticket):
        expert, slot = self.reads.pop(ticket)
        if ticket not in self.dropped:
            assert self.rig.holds(slot, expert)
            self.num_checked += 1
        self.dropped.discard(ticket)
        self.rig.slots[slot] = POISON
        self.free_slots.append(slot)


@pytest.mark.parametrize("rates", [(), (2.0, 1.0, 3.0)])
@pytest.mark.parametrize("seed", range(3))
def test_random_commands_give_right_bytes_and_no_late_write(monkeypatch, make_rig, rates, seed):
    ReadFaults(monkeypatch, seed, max_delay_s=0.001, partial_share=0.3)
    rig = make_rig(rates=rates)
    gpu = RandomGpu(rig, seed)
    for _ in range(12):
        piece_bytes = gpu.random.randrange(2, 10) * ALIGNMENT
        rig.reader.force_shape(ReadShape(piece_bytes, gpu.random.choice([2, 5, 32])))
        rig.reader.begin_pass()
        for _ in range(4):
            gpu.run_layer()
        rig.reader.end_pass()
        if gpu.random.random() < 0.3:
            gpu.settle()
    gpu.settle()
    rig.reader.close()
    gpu.check_free_slots()
    assert gpu.num_checked > 50

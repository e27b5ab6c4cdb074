"""Sets up a reader on files of random bytes, with Python in the GPU's place."""

import ctypes
import shutil
import time

import numpy as np

from ntx_gds.io.compare import settled_stamp
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.mirrored_reader import MirrorCopy
from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.modelfile.open_file import OpenFile, Span
from ntx_gds.native.read_queue import (
    MAX_URGENT_READS,
    QUEUE_COMMANDS,
    CommandKind,
    ReadCommand,
    ReadQueue,
)
from ntx_gds.weights.disk.reader import ExpertReader
from ntx_gds.weights.units import Extent
from tests.support.read_faults import host_route
from tests.support.recorder import Recorder

NUM_EXPERTS = 12
NUM_SLOTS = 16
EXTENT_BYTES = 8 * ALIGNMENT
SLOT_BYTES = 3 * EXTENT_BYTES
FILE_BYTES = 2 * NUM_EXPERTS * EXTENT_BYTES - 1000  # The last block is not whole.
FIRST_GUESS = MAX_URGENT_READS
POISON = 0xA5


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0002)


def open_sampled(path):
    """Opens a file. Only a change in its first block shows in its samples."""
    file = OpenFile(path)
    file.sample([Span(0, ALIGNMENT)])
    return file


class Rig:
    """Has two shards. Expert i has 1 + i % 3 extents, and the last expert ends with its shard.

    Args:
        rates: The GB/s of the original and of each mirror, if there are mirrors.
        open_route: Makes the route to VRAM from the slots' memory.
    """

    def __init__(self, folder, *, rates=(), io_path="direct", open_route=host_route, **options):
        random = np.random.default_rng(0)
        self.paths = [folder / "first.bin", folder / "second.bin"]
        self._contents = {path: random.bytes(FILE_BYTES) for path in self.paths}
        for path, content in self._contents.items():
            path.write_bytes(content)
        self.files = {path: open_sampled(path) for path in self.paths}
        self.experts = [self._extents(expert) for expert in range(NUM_EXPERTS)]
        self.copies = [MirrorCopy(self.files, rate) for rate in rates[:1]]
        for index, rate in enumerate(rates[1:]):
            self.copies.append(self._mirror(folder / f"mirror{index}", rate))

        self._memory = host_array(NUM_SLOTS * SLOT_BYTES)
        self.slots = self._memory.reshape(NUM_SLOTS, SLOT_BYTES)
        self.slots[:] = POISON
        self.queue_memory = host_array(ctypes.sizeof(ReadQueue))
        self.queue = ReadQueue.from_buffer(self.queue_memory.data)
        self._num_unposted = 0
        self.reporter = Recorder()
        self.reader = ExpertReader(
            self.queue_memory,
            self.experts,
            self.files,
            self.copies,
            io_path,
            self.reporter,
            vram_route=open_route(self._memory),
            **options,
        )

    def write(self, kind, ticket, expert=0, slot=0):
        """Writes a command, which the reader does not see before `post`."""
        target = slot * SLOT_BYTES
        if kind != CommandKind.READ_TO_VRAM:
            target += self._memory.ctypes.data
        if kind not in (CommandKind.HURRY, CommandKind.DROP, CommandKind.MORE_FOLLOW):
            self.queue.ended[ticket] = 0
        index = (self.queue.posted + self._num_unposted) % QUEUE_COMMANDS
        self.queue.commands[index] = ReadCommand(target, expert, ticket, kind)
        self._num_unposted += 1

    def post(self):
        self.queue.posted += self._num_unposted
        self._num_unposted = 0

    def post_reads(self, experts, kind=CommandKind.READ_TO_RAM):
        """Posts urgent reads. The i-th has ticket i and slot i."""
        for index, expert in enumerate(experts):
            self.slots[index] = POISON
            self.write(kind, index, expert, index)
        self.post()

    def wait_for(self, *tickets):
        wait_until(lambda: all(self.queue.ended[ticket] for ticket in tickets))

    def run_pass(self, experts=range(NUM_EXPERTS), kind=CommandKind.READ_TO_RAM):
        """Reads experts in one pass, and checks their bytes unless the pass raises."""
        self.reader.begin_pass()
        self.post_reads(experts, kind)
        self.wait_for(*range(len(experts)))
        self.reader.end_pass()
        for slot, expert in enumerate(experts):
            assert self.holds(slot, expert)

    def holds(self, slot, expert):
        """Tells whether a slot has an expert's bytes, and poison after its last block."""
        for path, offset, nbytes, slot_offset in self.experts[expert]:
            found = self.slots[slot, slot_offset : slot_offset + nbytes].tobytes()
            if found != self._contents[path][offset : offset + nbytes]:
                return False
        return (self.slots[slot, len(self.experts[expert]) * EXTENT_BYTES :] == POISON).all()

    def expert_bytes(self, experts=range(NUM_EXPERTS)):
        return sum(extent.nbytes for expert in experts for extent in self.experts[expert])

    def slot_of(self, call):
        return (call.address - self._memory.ctypes.data) // SLOT_BYTES

    def _extents(self, expert):
        first, second = self.paths
        places = [(first, expert), (second, expert), (second, NUM_EXPERTS + expert)]
        extents = []
        for index, (path, position) in enumerate(places[: 1 + expert % 3]):
            offset = position * EXTENT_BYTES
            nbytes = min(EXTENT_BYTES, FILE_BYTES - offset)
            extents.append(Extent(path, offset, nbytes, index * EXTENT_BYTES))
        return extents

    def _mirror(self, folder, rate):
        folder.mkdir()
        for path in self.paths:
            shutil.copy(path, folder)
        files = {path: open_sampled(folder / path.name) for path in self.paths}
        return MirrorCopy(files, rate, {path: settled_stamp(files[path]) for path in files})

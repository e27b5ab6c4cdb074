"""`cache_admit` finds all its victims at once, and they are those of a search for one at a time."""

import ctypes

import numpy as np
import pytest

from ntx_gds.backend.ops.moe import (
    DISK_NOTES_BYTES,
    HOST_SLOT,
    LAYER_COUNTERS,
    LOCATION_WORDS,
    SLOT_START,
    CacheState,
    ExpertDisk,
    ExpertTable,
    ExpertWeights,
    RamSlots,
    Routing,
)
from ntx_gds.backend.tensor import Tensor
from ntx_gds.native.read_queue import MAX_GUESSES, CommandKind, ReadQueue
from tests.kernels.bench import Bench
from tests.kernels.test_moe import moe_dims

N_LAYER = 48
N_EXPERT = 512
TOP_K = 10
EMPTY = -1
RESERVED = -2  # This and the next are as in kernels/disk/.
MAX_WRITE_BACKS = 4


class SerialPolicy:
    """Runs the first layer of a cache with a disk, and searches all slots for each victim."""

    def __init__(self, scores, vram, ram, topk_ids):
        self.scores = scores
        self.vram = vram.copy()
        self.ram = ram.copy()
        self.picks = np.unique(topk_ids)
        self.max_misses = topk_ids.size
        self.min_duplicates = min(topk_ids.size, max(TOP_K, len(ram) // 32))
        self.reads = []

    def run(self, guessed):
        _, ram_score = self.ram_victim(spoken_for=self.max_misses)
        misses = np.setdiff1d(self.picks, self.vram)
        evicted_score = -np.inf
        for expert in misses:
            slot, score = self.vram_victim(ram_score)
            evicted_score = max(evicted_score, score)
            self.vram[slot] = expert

        for expert in np.setdiff1d(misses, self.ram):
            self.read(CommandKind.READ_TO_RAM, expert, holder=expert)
        wanted = [each for each in guessed if each not in self.vram and each not in self.ram]
        for expert in list(dict.fromkeys(wanted))[:MAX_GUESSES]:
            self.read(CommandKind.GUESS_TO_RAM, expert, holder=RESERVED)

        written_back = {}
        for _ in range(MAX_WRITE_BACKS):
            source, score = self.vram_victim(ram_score, but_for=list(written_back.values()))
            target, target_score = self.ram_victim()
            if not target_score < score < evicted_score:
                break
            self.ram[target] = RESERVED
            written_back[target] = self.vram[source]
        self.ram[list(written_back)] = list(written_back.values())

    def read(self, kind, expert, holder):
        slot, _ = self.ram_victim()
        self.ram[slot] = holder
        self.reads.append((kind, expert, slot))

    def slot_scores(self, holders):
        scores = np.where(holders == EMPTY, -np.inf, self.scores[holders])
        return np.where(np.isin(holders, [*self.picks, RESERVED]), np.inf, scores)

    def vram_victim(self, ram_score, but_for=None):
        """Returns a slot and its score. With `but_for`, it takes only other costly experts."""
        scores = self.slot_scores(self.vram)
        is_costly = ~np.isin(self.vram, self.ram) & (scores > ram_score)
        if but_for is not None:
            scores[~is_costly | np.isin(self.vram, but_for)] = np.inf
        elif (scores[~is_costly] < np.inf).any():
            scores[is_costly] = np.inf
        return scores.argmin(), scores.min()

    def ram_victim(self, spoken_for=0):
        scores = self.slot_scores(self.ram)
        is_duplicate = np.isin(self.ram, self.vram) & np.isfinite(scores)
        if scores.min() > -np.inf and is_duplicate.sum() > self.min_duplicates + spoken_for:
            return np.where(is_duplicate, scores, -np.inf).argmax(), -np.inf
        return scores.argmin(), scores.min()


def random_cache(rng, vram_slots, ram_slots, duplicates, empty, order):
    """Returns the scores, and the expert in each slot of VRAM and of RAM."""
    experts = rng.permutation(N_LAYER * N_EXPERT)
    scores = rng.normal(size=len(experts)).astype(np.float32)
    vram = experts[:vram_slots].copy()
    ram = rng.permutation(experts[vram_slots - duplicates :][:ram_slots])
    scores[vram] += 2
    if order == "tied":
        scores = scores.round()
    elif order == "by lane":  # The coldest crowd into a few lanes, which loosens the bound.
        scores[ram] = np.arange(ram_slots) % 32 - 32
    vram[rng.choice(vram_slots, empty, replace=False)] = EMPTY
    ram[rng.choice(ram_slots, empty, replace=False)] = EMPTY
    return scores, vram, ram


def locations_of(vram, ram):
    """Returns the table of locations, in which a slot in VRAM starts at its own number."""
    locations = np.zeros((N_LAYER * N_EXPERT, LOCATION_WORDS), np.int32)
    for word, holders in ((SLOT_START, vram), (HOST_SLOT, ram)):
        locations[:, word] = -1
        locations[holders[holders >= 0], word] = np.flatnonzero(holders >= 0)
    return locations


@pytest.mark.parametrize("order", ["random", "tied", "by lane"])
@pytest.mark.parametrize(
    ("num_rows", "vram_slots", "ram_slots", "duplicates", "empty"),
    [
        (1, 2500, 12000, 22, 0),
        (1, 8000, 12000, 5, 2),
        (1, 2500, 12000, 900, 0),
        (4, 2500, 7000, 95, 3),
        (16, 2500, 12000, 330, 0),
        (16, 170, 300, 20, 1),
    ],
)
def test_victims(kernels, order, num_rows, vram_slots, ram_slots, duplicates, empty):
    rng = np.random.default_rng(duplicates)
    scores, vram, ram = random_cache(rng, vram_slots, ram_slots, duplicates, empty, order)
    topk_ids = np.array([rng.choice(N_EXPERT, TOP_K, replace=False) for _ in range(num_rows)])
    guessed_ids = rng.choice(N_EXPERT, topk_ids.shape)
    expected = SerialPolicy(scores, vram, ram, topk_ids)
    expected.run(N_EXPERT + guessed_ids.T.ravel())

    with kernels.scope():
        bench = Bench(kernels, moe_dims(N_EXPERT, TOP_K), num_rows)
        state = CacheState(
            locations=bench.put(locations_of(vram, ram)),
            scores=bench.put(scores),
            slot_to_expert=bench.put(vram),
            slot_starts=bench.put(np.arange(vram_slots)),
            num_slots=bench.put(np.array([vram_slots])),
            counters=bench.put(np.zeros(1 + N_LAYER * LAYER_COUNTERS, int)),
        )
        # Each slot has one byte, so a read's target is its slot.
        in_ram = RamSlots(bench.put(ram), Tensor(0, (ram_slots, 1)))
        disk = ExpertDisk(
            queue=bench.put(np.zeros(ctypes.sizeof(ReadQueue), np.uint8)),
            notes=bench.put(np.zeros(DISK_NOTES_BYTES, np.uint8)),
            patience_s=0,
            reads_to_vram=False,
            locations=state.locations,
            ram=in_ram,
            max_guesses=MAX_GUESSES,
            guessed_ids=bench.put(guessed_ids),
            next_ram=in_ram,
        )
        table = ExpertTable(state.locations.rows(0, N_EXPERT), vram=None, disk=disk)
        routing = Routing(None, bench.put(topk_ids), None, None)
        bench.ops.cache_admit(routing, 0, ExpertWeights(None, None, None, table), state)

        assert np.array_equal(bench.get_ints(state.slot_to_expert), expected.vram)
        assert np.array_equal(bench.get_ints(in_ram.slot_to_expert), expected.ram)
        words = [SLOT_START, HOST_SLOT]
        expected_locations = locations_of(expected.vram, expected.ram)
        assert np.array_equal(
            bench.get_ints(state.locations)[:, words], expected_locations[:, words]
        )
        queue = ReadQueue.from_buffer_copy(bench.get(disk.queue))

    commands = queue.commands[: queue.posted]
    reads = [command for command in commands if command.kind != CommandKind.MORE_FOLLOW]
    assert [(read.kind, read.expert, read.target) for read in reads] == expected.reads

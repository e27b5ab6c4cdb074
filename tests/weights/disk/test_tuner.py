"""Tunes simulated drives, whose times are noisy and depend on each pass's misses."""

import heapq
import math
import random
from functools import cache
from itertools import product
from typing import NamedTuple

import pytest

from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.sizes import GIB, MIB
from ntx_gds.weights.disk import tuner as tuner_module
from ntx_gds.weights.disk.tuner import DEPTHS, FIRST_SHAPE, PIECE_SIZES, ReadShape, ReadTuner
from tests.weights.disk.rig import EXTENT_BYTES

MATRIX_BYTES = 3.5 * MIB
MISS_COUNTS = (1, 1, 2, 3)  # of a layer that has any


class Drive(NamedTuple):
    """A piece has a latency, and the rate of one thread. All pieces share the drive itself."""

    gb_s: float
    thread_gb_s: float
    latency_us: float
    overhead_us: float  # The drive spends this on each piece, and does nothing else meanwhile.
    best_depth: int = 32  # Each doubling of the depth beyond this costs 15%.


DRIVES = {
    "virtual": Drive(gb_s=1.9, thread_gb_s=1.5, latency_us=300, overhead_us=200, best_depth=8),
    "ram": Drive(gb_s=70, thread_gb_s=2, latency_us=10, overhead_us=1),
    "nvme": Drive(gb_s=7, thread_gb_s=3, latency_us=80, overhead_us=5),
}


@cache
def layer_s(drive, shape, num_misses):
    pieces_per_matrix = math.ceil(MATRIX_BYTES / shape.piece_bytes)
    piece_bytes = MATRIX_BYTES / pieces_per_matrix
    thread_s = 1e-6 * drive.latency_us + 1e-9 * piece_bytes / drive.thread_gb_s
    drive_s = 1e-6 * drive.overhead_us + 1e-9 * piece_bytes / drive.gb_s
    threads_free_s = [0.0] * shape.depth
    drive_free_s = 0.0
    for _ in range(3 * num_misses * pieces_per_matrix):
        start_s = heapq.heappop(threads_free_s)
        drive_free_s = max(drive_free_s, start_s) + drive_s
        heapq.heappush(threads_free_s, max(drive_free_s, start_s + thread_s))
    return max(threads_free_s) * 1.15 ** max(math.log2(shape.depth / drive.best_depth), 0)


def mean_s(drive, shape):
    return sum(layer_s(drive, shape, num_misses) for num_misses in MISS_COUNTS)


def least_s(drive):
    return min(mean_s(drive, ReadShape(*shape)) for shape in product(PIECE_SIZES, DEPTHS))


def run(tuner, drive, total_bytes, rng):
    """Returns the share of the bytes that trials read, and the time against the best shape's."""
    nbytes = trial_bytes = relative_time = 0
    while nbytes < total_bytes:
        layers = rng.choices(MISS_COUNTS, k=rng.randrange(12))
        pass_bytes = int(3 * MATRIX_BYTES * sum(layers))
        pass_s = sum(layer_s(drive, tuner.shape, num_misses) for num_misses in layers)
        hiccup = 3 if rng.random() < 0.01 else 1
        nbytes += pass_bytes
        trial_bytes += pass_bytes * (tuner.shape != tuner.best)
        relative_time += pass_bytes * mean_s(drive, tuner.shape)
        tuner.record(pass_bytes, pass_s * rng.lognormvariate(0, 0.1) * hiccup)
    return trial_bytes / nbytes, relative_time / nbytes / least_s(drive)


@pytest.mark.parametrize("name", DRIVES)
@pytest.mark.parametrize("seed", range(5))
def test_it_comes_close_to_the_best_shape_with_few_trials(name, seed):
    rng = random.Random(seed)
    tuner = ReadTuner()
    early_trial_share, _ = run(tuner, DRIVES[name], 40 * GIB, rng)
    trial_share, relative_time = run(tuner, DRIVES[name], 500 * GIB, rng)
    assert early_trial_share < 0.15
    assert trial_share < 0.08
    assert relative_time < 1.06


@pytest.mark.parametrize("name", ["virtual", "ram"])
def test_the_first_shape_is_far_from_the_best_on_some_drives(name):
    assert mean_s(DRIVES[name], FIRST_SHAPE) > 1.15 * least_s(DRIVES[name])


def test_it_follows_a_drive_that_changes():
    rng = random.Random(0)
    tuner = ReadTuner()
    run(tuner, DRIVES["ram"], 100 * GIB, rng)
    run(tuner, DRIVES["virtual"], 150 * GIB, rng)
    _, relative_time = run(tuner, DRIVES["virtual"], 100 * GIB, rng)
    assert relative_time < 1.06


def test_one_lucky_pass_does_not_win():
    tuner = ReadTuner()
    while tuner.shape == tuner.best:
        tuner.record(GIB, 1.0)
    tuner.record(GIB, 0.5)
    assert tuner.best == FIRST_SHAPE


def test_the_reader_tunes_each_drive_from_its_own_urgent_reads(faults, make_rig, monkeypatch):
    records = []
    small_pieces = ReadShape(ALIGNMENT, 32)

    def record(tuner, nbytes, busy_s):
        records.append((nbytes, busy_s > 0))
        tuner.shape = small_pieces

    monkeypatch.setattr(tuner_module.ReadTuner, "record", record)
    rig = make_rig(rates=(0.01, 1.0))
    rig.run_pass([0])
    rig.run_pass([1])
    assert records == [(0, False), (EXTENT_BYTES, True), (0, False), (2 * EXTENT_BYTES, True)]
    assert [call.nbytes for call in faults.calls] == [EXTENT_BYTES] + [ALIGNMENT] * 16
    assert rig.reader.shapes == [FIRST_SHAPE] * 2

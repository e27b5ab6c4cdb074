"""The share and the choice to use the cores at all follow from made-up timings of machines."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.tensor import Tensor
from ntx_gds.weights.cores.balance import Balance, PassWork
from ntx_gds.weights.cores.trial import CoreTrial, TimedPass

GB = 1e9
LINK_RATE = 25 * GB
FAST = Tensor(0, (4096, 4096), Type.Q4_K)
SLOW = Tensor(0, (4096, 4096), Type.IQ2_XS)


def work_at(link_rate, core_rates, threads=8):
    """Returns a pass in which the link and each type take 10 ms."""
    seconds = 0.01
    return PassWork(
        link_bytes=int(link_rate * seconds),
        link_s=seconds,
        job_s=seconds * len(core_rates),
        core_bytes={dtype: int(rate * seconds) for dtype, rate in core_rates.items()},
        thread_s=dict.fromkeys(core_rates, threads * seconds),
    )


def test_each_type_gets_the_share_at_which_both_sides_end_together():
    balance = Balance(LINK_RATE)
    assert balance.share([FAST]) == pytest.approx(0.5)
    balance.add(work_at(20 * GB, {FAST.type: 60 * GB, SLOW.type: 5 * GB}))
    assert balance.share([FAST]) == pytest.approx(0.75, abs=0.01)
    assert balance.share([SLOW]) == pytest.approx(0.2, abs=0.01)
    assert 0.2 < balance.share([FAST, SLOW]) < 0.5


def test_the_share_follows_a_machine_that_gets_busy():
    balance = Balance(LINK_RATE)
    for rate in [75 * GB] * 100 + [25 * GB] * 12:
        balance.add(work_at(LINK_RATE, {FAST.type: rate}))
    assert balance.share([FAST]) == pytest.approx(0.5, abs=0.01)


def test_cores_that_get_no_work_get_another_chance():
    balance = Balance(LINK_RATE)
    balance.add(work_at(LINK_RATE, {FAST.type: 0.1 * GB}))
    assert balance.share([FAST]) < 0.01
    for _ in range(40):
        balance.add(work_at(LINK_RATE, {}))
    assert balance.share([FAST]) > 0.4


def decode(trial, rng, joint_rate, *, fixed_s=0.004, core_overhead_s=0.0, passes=4000):
    """Runs a MoE whose misses vary. Returns its time over the better way's, and the choices."""
    taken_s = 0.0
    always_s = {True: 0.0, False: 0.0}
    choices = []
    for _ in range(passes):
        nbytes = int(rng.uniform(0.1, 0.3) * GB)
        seconds = {
            True: fixed_s + core_overhead_s + nbytes / joint_rate,
            False: fixed_s + nbytes / LINK_RATE,
        }
        noise = rng.uniform(1, 1.02)
        choices.append(trial.uses_cores)
        taken_s += noise * seconds[choices[-1]]
        for choice in always_s:
            always_s[choice] += noise * seconds[choice]
        trial.add(TimedPass(noise * seconds[choices[-1]], nbytes, num_rows=1))
    return taken_s / min(always_s.values()), choices


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("joint_gb_s", [8, 20, 24, 25, 30, 45, 100])
@pytest.mark.parametrize("core_overhead_s", [0, 0.003])
def test_decode_is_within_two_percent_of_the_better_way(seed, joint_gb_s, core_overhead_s):
    rng = np.random.default_rng(seed)
    ratio, _ = decode(CoreTrial(LINK_RATE), rng, joint_gb_s * GB, core_overhead_s=core_overhead_s)
    assert ratio < 1.02


def test_cores_that_beat_what_the_link_could_do_are_never_put_on_trial():
    _, choices = decode(CoreTrial(LINK_RATE), np.random.default_rng(0), 100 * GB, fixed_s=0.001)
    assert all(choices)


def test_the_cores_leave_under_load_and_return_after_it():
    rng = np.random.default_rng(0)
    trial = CoreTrial(LINK_RATE)
    for joint_gb_s, should_win in ((60, True), (10, False), (60, True)):
        decode(trial, rng, joint_gb_s * GB, passes=1000)
        assert trial.cores_win == should_win


def test_a_pause_in_a_trial_does_not_end_the_trials():
    trial = CoreTrial(LINK_RATE)
    trial.add_timeout(0.05)
    while not trial.uses_cores:
        trial.add(TimedPass(0.012, int(0.2 * GB), num_rows=1))
    trial.add(TimedPass(3600, int(0.2 * GB), num_rows=1))
    assert not trial.uses_cores
    decode(trial, np.random.default_rng(0), 60 * GB, passes=2000)
    assert trial.cores_win

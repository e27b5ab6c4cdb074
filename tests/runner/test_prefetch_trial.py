"""Decode from disk guesses as many experts as measure fastest. The clock is made up."""

from collections import Counter

import pytest

from ntx_gds.runner.expert_prefetch import (
    PERIOD_PASSES,
    TRIAL_PASSES,
    WARM_UP_PASSES,
    PrefetchTrial,
)
from ntx_gds.weights.traffic import Traffic

TOP_K = 8
CHOICES = (0, TOP_K // 2, TOP_K)
EXPERT_BYTES = 1000
READ_S = 0.25  # The drive takes so long for an expert.
EVEN_TURNS = dict.fromkeys(CHOICES, TRIAL_PASSES // len(CHOICES))


class Machine:
    """Stands in for the clock, the backend and the drive, and runs passes through a trial."""

    def __init__(self):
        self._now_s = 0.0
        self._setup_s = 0.0
        self._traffic = Traffic()
        self.trial = PrefetchTrial(self, TOP_K, EXPERT_BYTES)

    def perf_counter(self):
        return self._now_s

    def setup_s(self):
        return self._setup_s

    def run(self, count, excess_s=(1, 1, 1), *, disk_uses=(0, 0, 0), rows=(1, 1, 1), setup_s=0):
        """Runs passes, and counts them by their guesses. A triple has a value for each choice."""
        choices = Counter()
        for _ in range(count):
            choices[self.trial.guesses_per_row] += 1
            index = CHOICES.index(self.trial.guesses_per_row)
            disk_s = disk_uses[index] * READ_S
            with self.trial.timing(rows[index], self._traffic):
                self._now_s += excess_s[index] + disk_s + setup_s
                self._setup_s += setup_s
                self._traffic.expert_uses["disk"] += disk_uses[index]
                self._traffic.streamed_bytes["disk"] += disk_uses[index] * EXPERT_BYTES
                self._traffic.disk_wait_s += disk_s
        return choices


@pytest.fixture
def machine(monkeypatch):
    """Gives a machine whose warm-up is over, so that a trial comes next."""
    machine = Machine()
    monkeypatch.setattr("ntx_gds.runner.stats.time", machine)
    assert machine.run(WARM_UP_PASSES, (1, 99, 1)) == {TOP_K // 2: WARM_UP_PASSES}
    return machine


@pytest.mark.parametrize(
    ("excess_s", "best"),
    [
        ((1, 0.9, 1.1), TOP_K // 2),
        ((1, 0.9, 0.8), TOP_K),
        ((1, 1.1, 0.9), TOP_K),
        ((1, 1.1, 1.2), 0),
        ((1, 0.99, 0.98), 0),
        ((1, 0.9, 0.89), TOP_K // 2),
    ],
)
def test_more_guesses_stay_only_where_they_clearly_gain(machine, excess_s, best):
    assert machine.run(TRIAL_PASSES, excess_s) == EVEN_TURNS
    assert set(machine.run(PERIOD_PASSES - TRIAL_PASSES, excess_s)) == {best}


@pytest.mark.parametrize(("later_excess_s", "best"), [((1, 1.05, 1.05), TOP_K), ((1, 2, 2), 0)])
def test_a_later_trial_must_outweigh_the_earlier(machine, later_excess_s, best):
    machine.run(PERIOD_PASSES, (1, 0.9, 0.6))
    assert machine.run(TRIAL_PASSES, later_excess_s) == EVEN_TURNS
    assert machine.trial.guesses_per_row == best


def test_a_choice_is_not_blamed_for_the_experts_that_its_passes_needed(machine):
    machine.run(TRIAL_PASSES, (1, 1, 0.7), disk_uses=(1, 2, 8))
    assert machine.trial.guesses_per_row == TOP_K


def test_passes_are_compared_by_the_row(machine):
    machine.run(TRIAL_PASSES, (1, 2, 1), rows=(1, 4, 1))
    assert machine.trial.guesses_per_row == TOP_K // 2


def test_a_pass_with_setup_is_neither_timed_nor_counted(machine):
    assert machine.run(5, (99, 99, 99), setup_s=0.01) == {0: 5}
    assert machine.run(TRIAL_PASSES, (1, 1.1, 1.2)) == EVEN_TURNS
    assert set(machine.run(9)) == {0}

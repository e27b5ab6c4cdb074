"""Decides by timing how many experts a layer guesses for the next, to read them from disk early.

A wrong guess takes the drive from a real miss, and guessing costs each layer a second router.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ntx_gds.backend.base import Backend
from ntx_gds.runner.stats import Stopwatch
from ntx_gds.sizes import ceil_div
from ntx_gds.weights.traffic import Traffic

# After the warm-up, each period starts with a trial.
WARM_UP_PASSES = 16
TRIAL_PASSES = 48
PERIOD_PASSES = 768

_MIN_GAIN = 0.02  # Another choice must save this share of a pass.
_CARRIED_OVER = 0.5  # One trial is noisy, so its passes keep this weight in the next.


def likelier_half(top_k: int) -> int:
    """Returns how many of a predicted top-k are nearly always selected."""
    return ceil_div(top_k, 2)


class PrefetchTrial:
    """Chooses among no guesses, the likelier half of the predicted top-k, and all of it.

    In a trial, passes take these by turns, so that a change of topic weighs on all alike. Passes
    differ widely in how many experts they need from disk. So they are compared by their *excess*,
    which is their time less what the drive takes for those experts.
    """

    def __init__(self, backend: Backend, top_k: int, expert_bytes: int) -> None:
        self._backend = backend
        self._expert_bytes = expert_bytes
        self._choices = (0, likelier_half(top_k), top_k)
        self._best = 1
        self._passes = -WARM_UP_PASSES
        # These are sums over the timed passes of each choice.
        self._rows = np.zeros(len(self._choices))
        self._seconds = np.zeros(len(self._choices))
        self._disk_uses = np.zeros(len(self._choices))

    @property
    def guesses_per_row(self) -> int:
        """Returns the choice for the next pass that is given to `timing`."""
        return self._choices[self._next_choice]

    @contextmanager
    def timing(self, num_rows: int, traffic: Traffic) -> Iterator[None]:
        """Counts a pass, and times it during a trial. The block must end by waiting for it."""
        stopwatch = Stopwatch(self._backend)
        disk_uses_before = traffic.expert_uses["disk"]
        yield
        if stopwatch.setup_s():  # A pass that prepares its graph is repeated.
            return
        step = self._passes % PERIOD_PASSES
        if step < TRIAL_PASSES:
            choice = self._next_choice
            self._rows[choice] += num_rows
            self._seconds[choice] += stopwatch.seconds()
            self._disk_uses[choice] += traffic.expert_uses["disk"] - disk_uses_before
        if step == TRIAL_PASSES - 1:
            self._finish_trial(traffic)
        self._passes += 1

    @property
    def _next_choice(self) -> int:
        step = self._passes % PERIOD_PASSES
        return step % len(self._choices) if step < TRIAL_PASSES else self._best

    def _finish_trial(self, traffic: Traffic) -> None:
        read_s = self._expert_bytes * traffic.disk_wait_s / max(traffic.streamed_bytes["disk"], 1)
        excess_s = (self._seconds - read_s * self._disk_uses) / self._rows
        row_s = self._seconds.sum() / self._rows.sum()
        # Each step to more guesses must pay, so a tie goes to the fewest reads.
        self._best = int(np.argmin(excess_s + _MIN_GAIN * row_s * np.arange(len(excess_s))))
        for sums in (self._rows, self._seconds, self._disk_uses):
            sums *= _CARRIED_OVER

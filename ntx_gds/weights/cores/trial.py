"""Decides from timed passes whether the cores take part at all.

A balanced share can still lose. RAM may be no faster than the link, or spinning threads may lower
the clocks of a laptop. So the way that is not in use gets a few passes now and then.
"""

from collections import deque
from statistics import median
from typing import NamedTuple

_RECENT_PASSES = 5  # The way in use is judged by so many.
_TRIAL_PASSES = 3
_TRIAL_TIME_SHARE = 0.005  # Trials may lose this share of the time.
_MIN_TRIAL_COST = 0.25  # A trial counts as losing at least this share of a pass.
# It counts as losing at most so many passes, because an answer's last pass seems to last until the
# next request.
_MAX_TRIAL_COST = 8
_MIN_GAIN = 0.02  # The cores must save this share of a pass to be worth their power.
_CLEAR_LOSS = 0.25  # A trial ends early after a pass that is so much slower.
# Passes with the cores need no trial while they take less than this share of the time that the link
# alone would need for their bytes.
_CLEAR_WIN = 0.85


class TimedPass(NamedTuple):
    """Describes a pass, up to the start of the next."""

    seconds: float
    ram_bytes: int  # of weights, by the link and by the cores together
    num_rows: int


class CoreTrial:
    """Chooses for each pass. `link_rate` is the link's alone, in bytes a second.

    The bytes of a MoE's passes differ widely. So passes are compared by their *excess*, which is
    their time less what the link alone would need for their bytes.

    Attributes:
        cores_win: The cores take part in every pass but those of a trial.
    """

    def __init__(self, link_rate: float) -> None:
        self.cores_win = True
        self._link_rate = link_rate
        self._recent: deque[TimedPass] = deque(maxlen=_RECENT_PASSES)
        self._trial: list[TimedPass] | None = None
        self._wait_s = 0.0  # The next trial may start after passes of so many seconds.

    @property
    def uses_cores(self) -> bool:
        """Tells whether the next pass should have the cores."""
        is_trial = self._trial is not None
        return self.cores_win != is_trial

    def add(self, timed: TimedPass) -> None:
        """Takes in a pass that ran as `uses_cores` said."""
        if self._recent and timed.num_rows != self._recent[-1].num_rows:
            self._start_afresh(timed)
        elif self._trial is None:
            self._add_usual(timed)
        else:
            self._add_to_trial(self._trial, timed)

    def add_timeout(self, lost_s: float) -> None:
        """Takes the cores off, after the device has waited so long for them in vain."""
        self.cores_win = False
        self._recent.clear()
        self._trial = None
        self._wait_s = lost_s / _TRIAL_TIME_SHARE

    def _start_afresh(self, timed: TimedPass) -> None:
        """Forgets the passes of another size, which cannot be compared with this one."""
        self._recent.clear()
        if self._trial is None:
            self._add_usual(timed)
        else:
            self._trial = None

    def _add_usual(self, timed: TimedPass) -> None:
        self._recent.append(timed)
        self._wait_s -= timed.seconds
        if len(self._recent) < _RECENT_PASSES or self._wait_s > 0:
            return
        margins = [_CLEAR_WIN * self._link_s(each) - each.seconds for each in self._recent]
        is_clear_win = self.cores_win and median(margins) > 0
        if not is_clear_win:
            self._trial = []

    def _add_to_trial(self, trial: list[TimedPass], timed: TimedPass) -> None:
        trial.append(timed)
        pass_s = median(each.seconds for each in self._recent)
        usual_excess_s = median(map(self._excess_s, self._recent))
        losses_s = [self._excess_s(each) - usual_excess_s for each in trial]
        if len(trial) < _TRIAL_PASSES and min(losses_s) < _CLEAR_LOSS * pass_s:
            return

        loss_s = median(losses_s)
        cores_gain_s = loss_s if self.cores_win else -loss_s
        cores_win = cores_gain_s > _MIN_GAIN * pass_s
        cost_s = _MIN_TRIAL_COST * pass_s
        if cores_win == self.cores_win:
            cost_s = max(cost_s, min(loss_s * len(trial), _MAX_TRIAL_COST * pass_s))
        else:
            self._recent.clear()
        self.cores_win = cores_win
        self._trial = None
        self._wait_s = cost_s / _TRIAL_TIME_SHARE

    def _link_s(self, timed: TimedPass) -> float:
        return timed.ram_bytes / self._link_rate

    def _excess_s(self, timed: TimedPass) -> float:
        return timed.seconds - self._link_s(timed)

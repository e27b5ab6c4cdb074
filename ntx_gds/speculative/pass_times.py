"""Estimates how long a pass of the target takes, from its number of rows and earlier timings.

The CPU's cores take part only in passes of up to a few rows. One row more can then take several
times as long, so the curve has a *step* there. Each side of a step is estimated from its own
timings.

This module is plain arithmetic, and reads no clock.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array

_TIMING_DECAY = 0.6  # A timing keeps this share of its old value at an update.
_TIMING_LIFETIME_PASSES = 256

# Above a step, passes are bound by the link, and take about the same time up to so many rows.
_LINK_BOUND_ROWS = 256
# Such a pass is still hoped to take only this share of one that has over twice its rows.
_SMALLER_PASS_SHARE = 0.75
# Until a step is timed, it is taken for this factor, so that only a promising draft tries it.
_UNTIMED_STEP = 1.5
# A step that is not timed again is taken to halve in so many passes, so that it does get tried.
_STEP_HALF_LIFE_PASSES = 512


class _Timing(NamedTuple):
    """Holds moving averages over the passes of about one size."""

    rows: float
    seconds: float
    last_pass: int


class _Segment:
    """Holds the timings between two steps, in a bucket for each power of two."""

    def __init__(self) -> None:
        self.timings: dict[int, _Timing] = {}
        self.smallest: _Timing | None = None  # It is kept even once it has grown stale.

    def record(self, num_rows: int, seconds: float, pass_number: int) -> None:
        bucket = _bucket_of(num_rows)
        old = self.timings.get(bucket, _Timing(num_rows, seconds, pass_number))
        timing = _Timing(
            rows=_TIMING_DECAY * old.rows + (1 - _TIMING_DECAY) * num_rows,
            seconds=_TIMING_DECAY * old.seconds + (1 - _TIMING_DECAY) * seconds,
            last_pass=pass_number,
        )
        self.timings[bucket] = timing
        # A long prompt says little about a small tree, so it does not take the place of one.
        is_prompt = num_rows > _LINK_BOUND_ROWS
        if self.smallest is None or (bucket == min(self.timings) and not is_prompt):
            self.smallest = timing

    def forget_stale(self, pass_number: int) -> None:
        self.timings = {
            bucket: timing
            for bucket, timing in self.timings.items()
            if pass_number - timing.last_pass < _TIMING_LIFETIME_PASSES
        }


class PassTimes:
    """Estimates for sizes that were not timed err on the quick side, so that those get tried.

    `steps` lists the numbers of rows, in rising order, after which the time may jump.
    """

    def __init__(self, steps: Sequence[int] = ()) -> None:
        self._steps = tuple(steps)
        self._segments = [_Segment() for _ in range(len(steps) + 1)]
        self._num_passes = 0

    @property
    def is_empty(self) -> bool:
        return not self._num_passes

    def is_below_step(self, num_rows: int) -> bool:
        """Tells whether a larger pass could lie beyond a step."""
        return self._segment_of(num_rows) < len(self._steps)

    def segments_of(self, rows: Array) -> Array:
        """Counts, for each number of rows, the steps that lie below it."""
        return np.searchsorted(self._steps, rows)

    def has_timed(self, num_rows: int) -> bool:
        """Tells whether a pass of about this size was timed lately."""
        return _bucket_of(num_rows) in self._segments[self._segment_of(num_rows)].timings

    def record(self, num_rows: int, seconds: float) -> None:
        """Adds the time of a pass, and forgets the timings that have grown stale."""
        self._num_passes += 1
        self._segments[self._segment_of(num_rows)].record(num_rows, seconds, self._num_passes)
        for segment in self._segments:
            segment.forget_stale(self._num_passes)

    def estimate_s(self, rows: Array) -> Array:
        """Estimates the seconds of a pass for each number of rows. It needs at least one timing."""
        first_timed = next(segment for segment in self._segments if segment.timings)
        below = sorted(first_timed.timings.values())
        seconds = _smooth_s(below, rows)

        below_step_s = 0.0  # This is the longest timing below the step.
        for index, step_rows in enumerate(self._steps):
            for timing in self._segments[index].timings.values():
                below_step_s = max(below_step_s, timing.seconds)
            above_step_s = self._above_step_s(self._segments[index + 1], rows, below_step_s)
            seconds = np.where(rows > step_rows, above_step_s, seconds)
        return seconds

    def _segment_of(self, num_rows: int) -> int:
        return bisect_left(self._steps, num_rows)

    def _above_step_s(self, segment: _Segment, rows: Array, below_step_s: float) -> Array:
        """Estimates passes that stay on the GPU. Those below the step only give a lower bound."""
        if segment.smallest is None:
            return np.full(rows.shape, _UNTIMED_STEP * below_step_s)

        smallest = segment.smallest
        age = self._num_passes - smallest.last_pass
        link_bound_s = smallest.seconds * min(_LINK_BOUND_ROWS / smallest.rows, 1)
        link_bound_s *= 0.5 ** (age / _STEP_HALF_LIFE_PASSES)
        seconds = np.where(2 * rows < smallest.rows, _SMALLER_PASS_SHARE, 1) * link_bound_s

        if segment.timings:
            timed_rows, timed_s = _rising(sorted(segment.timings.values()))
            seconds = np.minimum(seconds, timed_s[0])
            seconds = np.maximum(seconds, _least_s([0, *timed_rows], [0, *timed_s], rows))
        return np.asarray(np.maximum(seconds, below_step_s))


def _smooth_s(timings: list[_Timing], rows: Array) -> Array:
    """Estimates passes on a curve that has no step. The timings are sorted by their rows."""
    timed_rows, timed_s = _rising(timings)
    if len(timings) == 1:
        extrapolated = timed_s[0] * np.sqrt(rows / timed_rows[0])
    else:
        range_s = timed_s[-1] - timed_s[0]
        range_rows = timed_rows[-1] - timed_rows[0]
        extrapolated = timed_s[-1] + (rows - timed_rows[-1]) * range_s / range_rows

    if timed_rows[0] > 1:  # Assume that one row takes half as long as the smallest timed pass.
        timed_rows.insert(0, 1)
        timed_s.insert(0, timed_s[0] / 2)
    return np.where(rows > timed_rows[-1], extrapolated, _least_s(timed_rows, timed_s, rows))


def _rising(timings: list[_Timing]) -> tuple[list[float], list[float]]:
    """Returns the rows and the seconds of sorted timings. Fewer rows are never slower."""
    timed_rows = [timing.rows for timing in timings]
    timed_s = [timing.seconds for timing in timings]
    for index in reversed(range(len(timings) - 1)):
        timed_s[index] = min(timed_s[index + 1], timed_s[index])
    return timed_rows, timed_s


def _least_s(timed_rows: list[float], timed_s: list[float], rows: Array) -> Array:
    """Returns the least time that the timings on both sides allow.

    More rows never make a pass quicker, and they never raise its time per row.
    """
    below = np.searchsorted(timed_rows, rows, side="right") - 1
    above = np.searchsorted(timed_rows[:-1], rows)
    share_of_above = np.minimum(rows / np.take(timed_rows, above), 1)
    bound_from_below = np.take(timed_s, below)
    bound_from_above = np.take(timed_s, above) * share_of_above
    return np.asarray(np.maximum(bound_from_below, bound_from_above))


def _bucket_of(num_rows: int) -> int:
    return (num_rows - 1).bit_length()

"""These running estimates say what draft tokens are worth and what they cost.

A node's `path_prob` is the number of tokens that it is expected to yield. Its row lengthens the
target's pass, and that time is priced in tokens, at the rate that decoding has lately reached. The
best tree size is the one with the most tokens left after paying for its time.

This module is plain arithmetic, and reads no clock.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array

# Each estimate keeps this share of its old value at an update.
_CALIBRATION_DECAY = 0.99
_TIMING_DECAY = 0.6
_RATE_DECAY = 0.9

_CALIBRATION_PRIOR = 0.5  # A drafter starts as if so many tokens were predicted and accepted.
_TIMING_LIFETIME_PASSES = 256

# Credit is the time that drafting has saved, counted in plain passes.
_INITIAL_CREDIT = 3
_MAX_CREDIT = 16
_RETRY_CREDIT = 0.01  # Drafting may lose this share of the time, to learn whether it pays by now.
# A cycle is charged for so much set-up at most. The rest is compiling, which later runs are spared.
_MAX_SETUP_S = 0.05


class AcceptanceCalibration:
    """Estimates the factor that scales a drafter's probabilities to its recent acceptance."""

    def __init__(self) -> None:
        self._accepted = 0.0
        self._predicted = 0.0

    @property
    def factor(self) -> float:
        accepted = self._accepted + _CALIBRATION_PRIOR
        predicted = self._predicted + _CALIBRATION_PRIOR
        return min(1.0, accepted / predicted)

    def update(self, draft_probs: Mapping[int, float], sampled_token: int) -> None:
        """Compares the drafter's probabilities at one node with the token that was sampled there.

        This is a least-squares fit, so that an accepted long shot does not vouch for the rest.
        """
        sum_of_squares = sum(prob * prob for prob in draft_probs.values())
        if not sum_of_squares:
            return
        predicted = sum(draft_probs.values())
        accepted = predicted * draft_probs.get(sampled_token, 0.0) / sum_of_squares
        self._accepted = _CALIBRATION_DECAY * self._accepted + accepted
        self._predicted = _CALIBRATION_DECAY * self._predicted + predicted


class _Timing(NamedTuple):
    """Holds moving averages over the passes of about one size."""

    rows: float
    seconds: float
    last_pass: int


class PassTimes:
    """Estimates how long a pass of the target takes, from its number of rows.

    Estimates for sizes that were not timed err on the quick side, so that those sizes get tried.
    """

    def __init__(self) -> None:
        self._timings: dict[int, _Timing] = {}  # There is a bucket for each power of two.
        self._num_passes = 0

    @property
    def is_empty(self) -> bool:
        return not self._timings

    def has_timed(self, num_rows: int) -> bool:
        """Tells whether a pass of about this size was timed lately."""
        return _bucket_of(num_rows) in self._timings

    def record(self, num_rows: int, seconds: float) -> None:
        """Adds the time of a pass, and forgets the timings that have grown stale."""
        self._num_passes += 1
        bucket = _bucket_of(num_rows)
        old = self._timings.get(bucket, _Timing(num_rows, seconds, self._num_passes))
        self._timings[bucket] = _Timing(
            rows=_TIMING_DECAY * old.rows + (1 - _TIMING_DECAY) * num_rows,
            seconds=_TIMING_DECAY * old.seconds + (1 - _TIMING_DECAY) * seconds,
            last_pass=self._num_passes,
        )
        self._timings = {
            bucket: timing
            for bucket, timing in self._timings.items()
            if self._num_passes - timing.last_pass < _TIMING_LIFETIME_PASSES
        }

    def estimate_s(self, rows: Array) -> Array:
        """Estimates the seconds of a pass for each number of rows. It needs at least one timing."""
        timings = sorted(self._timings.values())
        timed_rows = [timing.rows for timing in timings]
        timed_s = [timing.seconds for timing in timings]
        for index in reversed(range(len(timings) - 1)):  # Fewer rows are never slower.
            timed_s[index] = min(timed_s[index + 1], timed_s[index])

        if len(timings) == 1:
            extrapolated = timed_s[0] * np.sqrt(rows / timed_rows[0])
        else:
            range_s = timed_s[-1] - timed_s[0]
            range_rows = timed_rows[-1] - timed_rows[0]
            extrapolated = timed_s[-1] + (rows - timed_rows[-1]) * range_s / range_rows

        if timed_rows[0] > 1:  # Assume that one row takes half as long as the smallest timed pass.
            timed_rows.insert(0, 1)
            timed_s.insert(0, timed_s[0] / 2)

        # Between two timings, take the least that both allow. More rows never make a pass quicker,
        # and they never raise its time per row.
        below = np.searchsorted(timed_rows, rows, side="right") - 1
        above = np.searchsorted(timed_rows[:-1], rows)
        bound_from_below = np.take(timed_s, below)
        bound_from_above = np.take(timed_s, above) * rows / np.take(timed_rows, above)
        interpolated = np.maximum(bound_from_below, bound_from_above)
        return np.where(rows > timed_rows[-1], extrapolated, interpolated)


class TreeSizer:
    """Chooses how many nodes to verify, and whether to draft at all.

    It spends a second wherever that yields more tokens than a second does on average.
    """

    def __init__(self, max_nodes: int) -> None:
        self.pass_times = PassTimes()
        self._tree_sizes = _allowed_tree_sizes(max_nodes)
        # These are decaying sums over the recent cycles.
        self._recent_tokens = 0.0
        self._recent_s = 0.0
        self._credit: float = _INITIAL_CREDIT

    @property
    def drafting_pays(self) -> bool:
        """Tells whether drafting has saved about as much time as it has cost."""
        return self._credit >= 0

    def tok_s(self, num_requests: int) -> float:
        """Returns the price of time: the rate of recent cycles, or of plain passes if higher."""
        plain_tok_s = num_requests / self._plain_pass_s(num_requests)
        recent_tok_s = self._recent_tokens / self._recent_s if self._recent_s else 0.0
        return max(plain_tok_s, recent_tok_s)

    def min_path_prob(self, num_requests: int) -> float:
        """Returns the `path_prob` below which a node is not worth its row, at any tree size."""
        rows = num_requests * self._tree_sizes
        seconds = self.pass_times.estimate_s(rows)
        seconds_per_draft_row = (seconds[1:] - seconds[0]) / (rows[1:] - rows[0])
        return self.tok_s(num_requests) * float(seconds_per_draft_row.min())

    def nodes_to_verify(self, path_probs: Sequence[float], num_requests: int) -> int:
        """Returns how many of the likeliest nodes the target's pass should have.

        `path_probs` is in falling order. It covers all the requests' nodes, the roots included.
        """
        rows = num_requests * self._tree_sizes
        rows = rows[rows <= len(path_probs)]
        expected_tokens = np.cumsum(path_probs)[rows - 1]
        cost_in_tokens = self.tok_s(num_requests) * self.pass_times.estimate_s(rows)
        net_tokens = expected_tokens - cost_in_tokens
        return int(rows[net_tokens.argmax()])

    def record_cycle(
        self, num_requests: int, num_tokens: int, seconds: float, setup_s: float = 0.0
    ) -> None:
        """Notes the yield and the time of a whole cycle that drafted."""
        self._recent_tokens = _RATE_DECAY * self._recent_tokens + num_tokens
        self._recent_s = _RATE_DECAY * self._recent_s + seconds
        if not self.pass_times.is_empty:
            charged_s = seconds + min(setup_s, _MAX_SETUP_S)
            passes_gained = num_tokens / num_requests
            passes_spent = charged_s / self._plain_pass_s(num_requests)
            passes_saved = passes_gained - passes_spent
            # The debt has a limit, so that one stall does not end drafting for good.
            self._credit = max(self._credit + passes_saved, -_MAX_CREDIT)
        self.earn_retry_credit()

    def earn_retry_credit(self) -> None:
        """Adds the small credit that every decode pass earns, so that drafting is tried again."""
        self._credit = min(self._credit + _RETRY_CREDIT, _MAX_CREDIT)

    def _plain_pass_s(self, num_requests: int) -> float:
        return float(self.pass_times.estimate_s(np.array(num_requests)))


def _bucket_of(num_rows: int) -> int:
    return (num_rows - 1).bit_length()


def _allowed_tree_sizes(max_nodes: int) -> Array:
    """Lists the sizes to choose from. They are few enough that each CUDA graph stays cached."""
    sizes = {max_nodes}
    sizes.update(range(1, 16))
    sizes.update(range(16, 64, 8))
    sizes.update(range(64, max_nodes, 32))
    return np.array(sorted(size for size in sizes if size <= max_nodes))

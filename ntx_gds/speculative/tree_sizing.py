"""These running estimates say what draft tokens are worth and what they cost.

A node's `path_prob` is the number of tokens that it is expected to yield. Its row lengthens the
target's pass, and that time is priced in tokens, at the rate that decoding has lately reached. The
best tree size is the one with the most tokens left after paying for its time.

This module is plain arithmetic, and reads no clock.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.speculative.pass_times import PassTimes

# Each estimate keeps this share of its old value at an update.
_CALIBRATION_DECAY = 0.99
_RATE_DECAY = 0.9

_CALIBRATION_PRIOR = 0.5  # A drafter starts as if so many tokens were predicted and accepted.

# Credit is the time that drafting has saved, counted in plain passes.
_INITIAL_CREDIT = 3
_MAX_CREDIT = 16
_RETRY_CREDIT = 0.01  # Drafting may lose this share of the time, to learn whether it pays by now.
# A cycle's set-up is charged as this share of a plain pass at most. A kernel or a graph is prepared
# only once, and its whole cost would switch a good drafter off for hundreds of quick passes.
_MAX_SETUP_PASSES = 0.25
# Trees beyond a step may give up this share of their time to passes below it. The cores tune
# their share only in those, so one slow timing must not keep them out for long.
_RETIMING_SHARE = 0.005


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


class TreeSizer:
    """Chooses how many nodes to verify, and whether to draft at all.

    It spends a second wherever that yields more tokens than a second does on average.
    `steps` are as for `PassTimes`.
    """

    def __init__(self, max_nodes: int, steps: Sequence[int] = ()) -> None:
        self.pass_times = PassTimes(steps)
        self._tree_sizes = _allowed_tree_sizes(max_nodes)
        # These are decaying sums over the recent cycles.
        self._recent_tokens = 0.0
        self._recent_s = 0.0
        self._credit: float = _INITIAL_CREDIT
        self._retiming_tokens = 0.0  # The next pass below a step may lose so many.

    @property
    def drafting_pays(self) -> bool:
        """Tells whether drafting has saved about as much time as it has cost."""
        return self._credit >= 0

    @property
    def may_pay_next(self) -> bool:
        """Tells whether drafting may pay once the current pass has earned its credit."""
        return self._credit + _RETRY_CREDIT >= 0

    def needs_plain_timing(self, num_requests: int) -> bool:
        """Tells whether a plain pass must come first, since no tree's time says what it takes."""
        pass_times = self.pass_times
        return pass_times.is_below_step(num_requests) and not pass_times.has_timed(num_requests)

    def tok_s(self, num_requests: int) -> float:
        """Returns the price of time: the rate of recent cycles, or of plain passes if higher."""
        plain_tok_s = num_requests / self._plain_pass_s(num_requests)
        recent_tok_s = self._recent_tokens / self._recent_s if self._recent_s else 0.0
        return max(plain_tok_s, recent_tok_s)

    def min_path_prob(self, num_requests: int) -> float:
        """Returns the `path_prob` below which a node is not worth its row, at any tree size."""
        rows = num_requests * self._tree_sizes
        seconds = self.pass_times.estimate_s(rows)
        # A step is paid for by the whole tree, so rows are priced from the start of their segment.
        segments = self.pass_times.segments_of(rows)
        first = np.searchsorted(segments, segments)
        extra_rows = rows - rows[first]
        extra_s = seconds - seconds[first]
        is_priced = extra_rows > 0
        if not is_priced.any():
            return 0.0
        seconds_per_row = extra_s[is_priced] / extra_rows[is_priced]
        return self.tok_s(num_requests) * float(seconds_per_row.min())

    def nodes_to_verify(self, path_probs: Sequence[float], num_requests: int) -> int:
        """Returns how many of the likeliest nodes the target's pass should have.

        `path_probs` is in falling order. It covers all the requests' nodes, the roots included.
        """
        rows = num_requests * self._tree_sizes
        rows = rows[rows <= len(path_probs)]
        expected_tokens = np.cumsum(path_probs)[rows - 1]
        cost_in_tokens = self.tok_s(num_requests) * self.pass_times.estimate_s(rows)
        net_tokens = expected_tokens - cost_in_tokens
        best = int(net_tokens.argmax())

        segments = self.pass_times.segments_of(rows)
        num_below_step = np.count_nonzero(segments < segments[best])
        if not num_below_step:
            self._retiming_tokens = 0.0
            return int(rows[best])

        # The best size is beyond a step. That holds only if the near side is timed, and lately.
        last_below_step = int(rows[num_below_step - 1])
        if not self.pass_times.has_timed(last_below_step):
            return last_below_step
        best_below_step = net_tokens[:num_below_step].argmax()
        self._retiming_tokens += _RETIMING_SHARE * cost_in_tokens[best]
        if net_tokens[best] - net_tokens[best_below_step] <= self._retiming_tokens:
            self._retiming_tokens = 0.0
            return int(rows[best_below_step])
        return int(rows[best])

    def record_cycle(
        self,
        num_requests: int,
        num_rows: int,
        num_tokens: int,
        seconds: float,
        setup_s: float = 0.0,
    ) -> None:
        """Notes the yield and the time of a whole cycle that drafted."""
        self._recent_tokens = _RATE_DECAY * self._recent_tokens + num_tokens
        self._recent_s = _RATE_DECAY * self._recent_s + seconds
        if not self.pass_times.is_empty:
            plain_s = self._plain_pass_s(num_requests)
            charged_s = seconds + min(setup_s, _MAX_SETUP_PASSES * plain_s)
            passes_gained = num_tokens / num_requests
            passes_spent = charged_s / plain_s
            # Beyond a step, one unlucky tree loses several plain passes. It counts as one loss.
            passes_saved = (passes_gained - passes_spent) / self._step_factor(
                num_requests, num_rows
            )
            # The debt has a limit, so that one stall does not end drafting for good.
            self._credit = max(self._credit + passes_saved, -_MAX_CREDIT)
        self.earn_retry_credit()

    def earn_retry_credit(self) -> None:
        """Adds the small credit that every decode pass earns, so that drafting is tried again."""
        self._credit = min(self._credit + _RETRY_CREDIT, _MAX_CREDIT)

    def _step_factor(self, num_requests: int, num_rows: int) -> float:
        """Returns how many plain passes a pass beyond a step takes, or 1 if no step is between."""
        rows = np.array([num_requests, num_rows])
        plain_segment, segment = self.pass_times.segments_of(rows)
        if segment == plain_segment:
            return 1.0
        plain_s, seconds = self.pass_times.estimate_s(rows)
        return float(seconds / plain_s)

    def _plain_pass_s(self, num_requests: int) -> float:
        return float(self.pass_times.estimate_s(np.array(num_requests)))


def _allowed_tree_sizes(max_nodes: int) -> Array:
    """Lists the sizes to choose from. They are few enough that each CUDA graph stays cached."""
    sizes = {max_nodes}
    sizes.update(range(1, 16))
    sizes.update(range(16, 64, 8))
    sizes.update(range(64, max_nodes, 32))
    return np.array(sorted(size for size in sizes if size <= max_nodes))

"""Running estimates of what guesses are worth and what they cost. Plain arithmetic, with no clock."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array

_STALE_PASSES = 256
_FIRST_CREDIT, _MAX_CREDIT = 3, 16  # in plain passes
_MAX_SETUP_S = 0.05  # that counts against a cycle. Longer is compiling, which later runs are spared
_EXPLORING = 0.01  # the share of time that drafting may lose, to learn whether it has begun to pay


class AcceptanceCalibration:
    """The factor by which a drafter's odds have lately been too high."""

    def __init__(self) -> None:
        self._hits = self._promised = 0.0

    @property
    def value(self) -> float:
        return min(1.0, (self._hits + 0.5) / (self._promised + 0.5))

    def learn(self, offers: Mapping[int, float], token: int) -> None:
        """A least-squares fit, so that a hit on a long shot does not vouch for the favourites."""
        if squares := sum(odds * odds for odds in offers.values()):
            promised = sum(offers.values())
            self._hits = 0.99 * self._hits + promised * offers.get(token, 0.0) / squares
            self._promised = 0.99 * self._promised + promised


class _Timing(NamedTuple):
    rows: float
    seconds: float
    pass_number: int


class PassTimes:
    """A pass's time by its rows. Guesses err on the quick side, so that each gets tried and then is known."""

    def __init__(self) -> None:
        self._timings: dict[int, _Timing] = {}  # by power of two
        self._passes = 0

    def __bool__(self) -> bool:
        return bool(self._timings)

    def knows(self, rows: int) -> bool:
        return (rows - 1).bit_length() in self._timings

    def learn(self, rows: int, seconds: float) -> None:
        self._passes += 1
        new = _Timing(rows, seconds, self._passes)
        old = self._timings.get(bucket := (rows - 1).bit_length(), new)
        self._timings[bucket] = _Timing(
            0.6 * old.rows + 0.4 * rows, 0.6 * old.seconds + 0.4 * seconds, self._passes
        )
        self._timings = {
            key: t
            for key, t in self._timings.items()
            if self._passes - t.pass_number < _STALE_PASSES
        }

    def seconds(self, rows: Array) -> Array:
        timings = sorted(self._timings.values())
        known = [t.rows for t in timings]
        times = list(accumulate((t.seconds for t in reversed(timings)), min))[
            ::-1
        ]  # fewer rows are never slower
        if len(known) == 1:
            beyond = times[0] * np.sqrt(rows / known[0])
        else:
            beyond = times[-1] + (rows - known[-1]) * (times[-1] - times[0]) / (
                known[-1] - known[0]
            )
        if known[0] > 1:
            known, times = [1, *known], [times[0] / 2, *times]
        # Between two timings, the least that both allow: no row makes a pass quicker, or dearer by the row.
        below, above = np.searchsorted(known, rows, "right") - 1, np.searchsorted(known[:-1], rows)
        between = np.maximum(
            np.take(times, below), np.take(times, above) * rows / np.take(known, above)
        )
        return np.where(rows > known[-1], beyond, between)


class TreeSizer:
    """Spends a second wherever that earns more tokens than a second does on average."""

    def __init__(self, most_nodes: int) -> None:
        self.times = PassTimes()
        # Few enough sizes that each one's graph stays cached.
        sizes = {*range(1, 17), *range(16, 65, 8), *range(64, most_nodes, 32), most_nodes}
        self._sizes = np.array(sorted(size for size in sizes if size <= most_nodes))
        self._tokens = self._seconds = 0.0
        self._credit: float = _FIRST_CREDIT

    @property
    def pays(self) -> bool:
        """Whether drafting has saved about as much time as it has cost."""
        return self._credit >= 0

    def tok_s(self, sequences: int) -> float:
        plain = sequences / float(self.times.seconds(np.array(sequences)))
        return max(plain, self._tokens / self._seconds if self._seconds else 0.0)

    def least_chance(self, sequences: int) -> float:
        """No node with less is worth its row, at any size."""
        rows = sequences * self._sizes
        seconds = self.times.seconds(rows)
        return self.tok_s(sequences) * float(
            ((seconds[1:] - seconds[0]) / (rows[1:] - rows[0])).min()
        )

    def nodes_to_check(self, chances: Sequence[float], sequences: int) -> int:
        """`chances` fall, and are those of all sequences' nodes, the roots included."""
        rows = sequences * self._sizes
        rows = rows[rows <= len(chances)]
        worth = np.cumsum(chances)[rows - 1] - self.tok_s(sequences) * self.times.seconds(rows)
        return int(rows[worth.argmax()])

    def learn(self, sequences: int, tokens: int, seconds: float, setup_s: float = 0.0) -> None:
        """Of a whole cycle that drafted."""
        self._tokens, self._seconds = 0.9 * self._tokens + tokens, 0.9 * self._seconds + seconds
        if self.times:
            plain_s = float(self.times.seconds(np.array(sequences)))
            saved = tokens / sequences - (seconds + min(setup_s, _MAX_SETUP_S)) / plain_s
            self._credit = max(
                self._credit + saved, -_MAX_CREDIT
            )  # one stall must not end drafting for good
        self.rest()

    def rest(self) -> None:
        """A pass has gone by."""
        self._credit = min(self._credit + _EXPLORING, _MAX_CREDIT)

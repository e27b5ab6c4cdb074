"""Finds the read size and the depth that measure best on a drive, from the reads of real passes."""

from dataclasses import dataclass
from typing import NamedTuple

from ntx_gds.native.reader import MAX_DEPTH
from ntx_gds.sizes import GIB, KIB, MIB

WHOLE_EXTENTS = GIB  # No extent is cut at this size.
PIECE_SIZES = (256 * KIB, 512 * KIB, MIB, 2 * MIB, 4 * MIB, WHOLE_EXTENTS)
DEPTHS = (4, 8, 16, MAX_DEPTH)

# A step moves along the sizes and along the depths. The first two keep the bytes in flight. They
# matter because more depth is of no use to a layer's few misses unless those are cut finer too.
_STEPS = ((-1, 1), (1, -1), (-1, 0), (1, 0), (0, 1), (0, -1))
_TRIAL_SHARE = 1 / 8  # of the bytes, while a trial is under way
_MIN_GAIN = 1.03
# A candidate loses as soon as it lacks that gain after the first amount. To win, it must keep the
# gain until the second.
_BYTES_TO_LOSE = 128 * MIB
_BYTES_TO_WIN = 512 * MIB
_PASSES_TO_WIN = 4
_REST_BYTES = 64 * GIB  # Once every neighbour has lost, this much is read without a trial.


class ReadShape(NamedTuple):
    """Says how a drive is read: in pieces of at most `piece_bytes`, and `depth` at a time."""

    piece_bytes: int
    depth: int


FIRST_SHAPE = ReadShape(MIB, 16)


@dataclass
class _Tally:
    nbytes: int = 0
    busy_s: float = 0.0
    num_passes: int = 0

    @property
    def bytes_per_s(self) -> float:
        return self.nbytes / self.busy_s


class ReadTuner:
    """Climbs from the best shape to a neighbour that measures better. It only does arithmetic.

    A candidate's passes are spread among those of the best shape, so that both meet the same load.

    Attributes:
        best: The shape that has measured best so far.
        shape: The shape for the next pass, which is `best` or a candidate.
    """

    def __init__(self) -> None:
        self.best = FIRST_SHAPE
        self.shape = FIRST_SHAPE
        self._steps = self._possible_steps()  # These are yet to be tried, the first one now.
        self._restart_tallies()

    def record(self, nbytes: int, busy_s: float) -> None:
        """Takes what the drive read in a pass with `shape`, and chooses the next pass's."""
        if nbytes <= 0 or busy_s <= 0:
            return
        is_trial = self.shape != self.best
        tally = self._candidate_tally if is_trial else self._best_tally
        tally.nbytes += nbytes
        tally.busy_s += busy_s
        tally.num_passes += 1

        if is_trial:
            self._judge_candidate()
        elif not self._steps and tally.nbytes >= _REST_BYTES:
            self._steps = self._possible_steps()
            self._restart_tallies()
        self.shape = self._neighbour(self._steps[0]) if self._is_trial_due() else self.best

    def _is_trial_due(self) -> bool:
        """Tells whether the candidate can have one more average pass, and stay within its share."""
        best = self._best_tally
        if not self._steps or not best.num_passes:
            return False
        trial_bytes = self._candidate_tally.nbytes + best.nbytes / best.num_passes
        return trial_bytes <= _TRIAL_SHARE * (trial_bytes + best.nbytes)

    def _judge_candidate(self) -> None:
        tally = self._candidate_tally
        is_ahead = tally.bytes_per_s > _MIN_GAIN * self._best_tally.bytes_per_s
        if not is_ahead and tally.nbytes >= _BYTES_TO_LOSE:
            self._steps.pop(0)
            self._restart_tallies()
        elif is_ahead and tally.nbytes >= _BYTES_TO_WIN and tally.num_passes >= _PASSES_TO_WIN:
            winning_step = self._steps[0]
            self.best = self.shape
            # The same direction is the most promising.
            self._steps = sorted(self._possible_steps(), key=lambda step: step != winning_step)
            self._restart_tallies()

    def _restart_tallies(self) -> None:
        self._best_tally = _Tally()
        self._candidate_tally = _Tally()

    def _possible_steps(self) -> list[tuple[int, int]]:
        size_index = PIECE_SIZES.index(self.best.piece_bytes)
        depth_index = DEPTHS.index(self.best.depth)
        return [
            (size_step, depth_step)
            for size_step, depth_step in _STEPS
            if 0 <= size_index + size_step < len(PIECE_SIZES)
            and 0 <= depth_index + depth_step < len(DEPTHS)
        ]

    def _neighbour(self, step: tuple[int, int]) -> ReadShape:
        size_step, depth_step = step
        piece_bytes = PIECE_SIZES[PIECE_SIZES.index(self.best.piece_bytes) + size_step]
        depth = DEPTHS[DEPTHS.index(self.best.depth) + depth_step]
        return ReadShape(piece_bytes, depth)

"""Balances the cores against the link, so that both finish their bytes at the same time.

Both rates are measured in real passes, while the two compete for RAM. So a slow weight type, a busy
machine or a narrow link each move the share by themselves.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.tensor import Tensor

_DECAY = 0.7  # Each pass leaves the earlier ones so much of their weight.
# Every estimate includes a made-up sample of this length, in which the cores are as fast as the
# link. It gives the first share. If the cores get no work, it soon outweighs their old samples, so
# they get another chance.
_PRIOR_S = 1e-6


class PassWork(NamedTuple):
    """Says what the link and the cores did in one pass."""

    link_bytes: int  # These may be a sample of the pass's transfers.
    link_s: float
    job_s: float  # The cores had a job for so long.
    core_bytes: Mapping[Type, int]
    thread_s: Mapping[Type, float]  # The threads' time on each type, added up.


class Balance:
    """Keeps decaying averages of the rates. `link_rate` is the link's alone, in bytes a second."""

    def __init__(self, link_rate: float) -> None:
        self._prior_bytes = link_rate * _PRIOR_S
        self._link_bytes = 0.0
        self._link_s = 0.0
        self._core_bytes: dict[Type, float] = defaultdict(float)
        self._core_s: dict[Type, float] = defaultdict(float)

    def add(self, work: PassWork) -> None:
        """Takes in a pass in which the cores were allowed to take part."""
        self._link_bytes = _DECAY * self._link_bytes + work.link_bytes
        self._link_s = _DECAY * self._link_s + work.link_s
        for dtype in self._core_bytes:
            self._core_bytes[dtype] *= _DECAY
            self._core_s[dtype] *= _DECAY

        # A job may mix types, so its time is divided among them as the threads' time is.
        total_thread_s = sum(work.thread_s.values())
        for dtype, thread_s in work.thread_s.items():
            if thread_s > 0:
                self._core_bytes[dtype] += work.core_bytes[dtype]
                self._core_s[dtype] += work.job_s * thread_s / total_thread_s

    def share(self, matrices: Iterable[Tensor]) -> float:
        """Returns the share of these matrices' bytes that the cores should take."""
        link_s = 0.0
        core_s = 0.0
        for matrix in matrices:
            dtype = matrix.type
            link_s += matrix.nbytes / self._rate(self._link_bytes, self._link_s)
            core_s += matrix.nbytes / self._rate(self._core_bytes[dtype], self._core_s[dtype])
        return link_s / (link_s + core_s)

    def _rate(self, nbytes: float, seconds: float) -> float:
        return (nbytes + self._prior_bytes) / (seconds + _PRIOR_S)

"""What a multi-token-prediction layer needs beyond an ordinary one."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ntx_gds.backend.tensor import Tensor


class MtpDims(NamedTuple):
    input_dim: int  # of an embedding and a hidden state side by side, which one matrix projects


class MtpOps(ABC):
    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, out: Tensor, column: int = 0) -> None:
        """Writes rms_norm(x) * weight to `out`, from that column on. `out` may be `x`."""

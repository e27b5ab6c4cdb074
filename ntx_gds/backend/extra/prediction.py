"""What a multi-token-prediction layer needs beyond an ordinary one."""

from abc import ABC, abstractmethod

from ntx_gds.backend.extra import ExtraOps
from ntx_gds.backend.tensor import Tensor


class PredictionOps(ExtraOps, ABC):
    feature = "multi-token prediction"

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, out: Tensor, column: int = 0) -> None:
        """Writes rms_norm(x) * weight to `out`, from that column on. `out` may be `x`."""

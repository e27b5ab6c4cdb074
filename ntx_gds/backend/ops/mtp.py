"""Declares what a multi-token prediction (MTP) layer needs beyond an ordinary layer."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ntx_gds.backend.tensor import Tensor


class MtpDims(NamedTuple):
    """A model that is loaded with its MTP layer has this in `Dims.extras`."""

    input_dim: int  # eh_proj takes an embedding and a hidden state, side by side.


class MtpOps(ABC):
    """A norm on its own, with which an MTP layer builds its input. An indexer may use it too."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor, column: int = 0) -> None:
        """Writes rms_norm(x) * weight to the columns of `out` from `column` on.

        `out` may be `x`. `weight` may have the weights of several rows, which then take turns.
        """

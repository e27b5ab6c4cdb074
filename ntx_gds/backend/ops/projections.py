"""Declares linear layers that run several at a time, so that a decode step has few launches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from ntx_gds.backend.ops.core import Linear
from ntx_gds.backend.tensor import Tensor


@dataclass(frozen=True)
class ProjectionDims:
    """Reserves the workspace for a shape that a module gives `ProjectionOps` or `Ops.linear`."""

    inputs: int  # of one group
    outputs: int  # of all the layers or groups together
    groups: int = 1


class ProjectionOps(ABC):
    """Several matrices on one input, and a block-diagonal matrix."""

    @abstractmethod
    def project(
        self, x: Tensor, norm: Tensor | None, layers: Sequence[tuple[Linear, Tensor]]
    ) -> None:
        """Works as `linear` does, for each pair of a layer and its output."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """Multiplies each group of x's values by a matrix of its own.

        `x` is [row, groups * inputs], `weight` is [groups, outputs, inputs], and `out` is
        [row, groups * outputs].
        """

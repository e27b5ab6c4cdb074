"""Declares the ops through which a device shares its work with the CPU's cores.

A `Linear` with `core_rows`, or an `ExpertTable` with `cores`, makes the usual ops hand work over.
That changes no bit of their results. kernels/cores/mailbox.h describes the hand-off.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ntx_gds.backend.tensor import Tensor

HANDOFF_BYTES = 2048  # This is room for `struct Handoff` of kernels/cores/handoff.cuh.

# This is how the host reads `struct HandoffTotals`.
HANDOFF_TOTALS = np.dtype(
    [("link_bytes", "i8"), ("link_ns", "i8"), ("core_expert_bytes", "i8"), ("late_passes", "i8")]
)


class CoreLink(NamedTuple):
    """Connects the ops to the cores' workers."""

    mailbox: Tensor  # pinned RAM, as kernels address it
    handoff: Tensor  # HANDOFF_BYTES of device memory, which start as zeros
    input_floats: int  # the mailbox's room for a job's inputs
    result_floats: int  # and for its results
    patience_s: float  # After waiting so long for a job, the device does the rest of the pass.


class CoreOps(ABC):
    """The ops of a device that can work beside the cores."""

    @abstractmethod
    def with_cores(self, link: CoreLink) -> Self:
        """Returns ops that can hand work over through this link."""

    @abstractmethod
    def can_split(self, matrices: Sequence[Tensor]) -> bool:
        """Tells whether these matrices, which multiply one row together, may have `core_rows`."""

    @abstractmethod
    def end_core_pass(self, passes_begun: int, host_totals: Tensor) -> None:
        """Lets the workers rest, and writes HANDOFF_TOTALS to pinned RAM."""

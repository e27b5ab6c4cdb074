"""Describes a recurrent state, whatever ops work on it."""

from typing import NamedTuple, Protocol

from ntx_gds.backend.tensor import Tensor


class StateDims(Protocol):
    """Gives the sizes of one module's recurrent state."""

    @property
    def state_floats(self) -> int:
        """Returns the size of one sequence's state."""

    @property
    def record_floats(self) -> int:
        """Returns the size of what a node of a draft tree writes in place of updating the state."""


class StateBuffers(NamedTuple):
    """One module's states and records, for all sequences. `Rows.states` indexes them."""

    states: Tensor  # float32 [slot, state_floats]
    records: Tensor  # float32 [node, record_floats]

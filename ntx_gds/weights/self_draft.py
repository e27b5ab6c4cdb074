"""A self-draft runs a streamed model wholly from VRAM, with 4-bit copies of its streamed units."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import TENSOR_ALIGNMENT
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import Ops
from ntx_gds.backend.tensor import Tensor, bytes_of
from ntx_gds.report import Reporter
from ntx_gds.sizes import round_up
from ntx_gds.weights.placement import Placement
from ntx_gds.weights.store import WeightStore
from ntx_gds.weights.units import Unit

_Q4_0_BLOCK_VALUES = 32


def self_draft_bytes(unit: Unit) -> int:
    """Returns the VRAM that the self-draft's copy of the unit takes."""
    copies = [describe_copy(tensor, address=0) for tensor in unit.tensors().values()]
    return sum(_padded_bytes(copy) for copy in copies)


def evictable_units(units: Sequence[Unit], placement: Placement, max_floor: int) -> list[Unit]:
    """Returns the units that the highest floor streams, in the order of use."""
    indices = {part.unit_index for part in placement.parts if part.offset < max_floor}
    return [units[index] for index in sorted(indices)]


def describe_copy(tensor: Tensor, address: int) -> Tensor:
    """Describes a tensor's copy. It is in Q4_0 if that is possible and smaller."""
    is_matrix = len(tensor.shape) == 2 and tensor.type != Type.I32
    if is_matrix and tensor.shape[1] % _Q4_0_BLOCK_VALUES == 0:
        q4_row_bytes = bytes_of(Type.Q4_0, tensor.shape[1])
        if q4_row_bytes < tensor.row_bytes:
            return Tensor(address, tensor.shape, Type.Q4_0)
    return Tensor(address, tensor.shape, tensor.type)


def _padded_bytes(tensor: Tensor) -> int:
    return round_up(tensor.nbytes, TENSOR_ALIGNMENT)


class SelfDraftWeights:
    """Stands in for the weight store in the self-draft's passes.

    It has the units that are in place at the moment, and copies of any that a floor can evict.
    """

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._copies: dict[Unit, dict[str, Tensor]] = {}

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._copies or self._store.is_in_place(unit)

    def make_copies(
        self, backend: Backend, ops: Ops, units: Sequence[Unit], reporter: Reporter
    ) -> None:
        """Copies the `evictable_units`, in one pass of the store. Blocks."""
        memory = backend.alloc(sum(self_draft_bytes(unit) for unit in units))
        address = memory.address
        total_bytes = sum(unit.nbytes for unit in units)
        with reporter.progress("Making 4-bit copies", total_bytes, in_bytes=True) as advance:
            for unit in units:
                self._copies[unit] = {}
                with self._store.use(unit) as tensors:
                    for name, tensor in tensors.items():
                        copy = describe_copy(tensor, address)
                        if copy.type == tensor.type:
                            backend.compute.copy(tensor, copy)
                        else:
                            ops.requantize(tensor, copy)
                        self._copies[unit][name] = copy
                        address += _padded_bytes(copy)
                advance(unit.nbytes)
            backend.compute.sync()

    @contextmanager
    def use(self, unit: Unit) -> Iterator[dict[str, Tensor]]:
        """Yields the tensors of the unit itself if it is in place, or else those of its copy."""
        if self._store.is_in_place(unit):
            with self._store.use(unit) as tensors:
                yield tensors
        else:
            yield self._copies[unit]

"""A self-draft runs a streamed model wholly from VRAM, with 4-bit copies of its streamed units."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import Ops
from ntx_gds.backend.tensor import Tensor, bytes_of
from ntx_gds.report import Reporter
from ntx_gds.sizes import round_up
from ntx_gds.weights.store import WeightStore
from ntx_gds.weights.units import Unit

_Q4_0_BLOCK_VALUES = 32
_TENSOR_ALIGNMENT = 256


def self_draft_bytes(unit: Unit) -> int:
    """Returns the VRAM that the self-draft's copy of the unit takes."""
    copies = [_describe_copy(tensor, address=0) for tensor in unit.tensors().values()]
    return sum(_padded_bytes(copy) for copy in copies)


def _describe_copy(tensor: Tensor, address: int) -> Tensor:
    """Describes a tensor's copy. It is in Q4_0 if that is possible and smaller."""
    is_matrix = len(tensor.shape) == 2
    if is_matrix and tensor.shape[1] % _Q4_0_BLOCK_VALUES == 0:
        q4_row_bytes = bytes_of(Type.Q4_0, tensor.shape[1])
        if q4_row_bytes < tensor.row_bytes:
            return Tensor(address, tensor.shape, Type.Q4_0)
    return Tensor(address, tensor.shape, tensor.type)


def _padded_bytes(tensor: Tensor) -> int:
    return round_up(tensor.nbytes, _TENSOR_ALIGNMENT)


class SelfDraftWeights:
    """Stands in for the weight store in the self-draft's passes.

    It has the store's resident units from the start, and the streamed ones once they are copied.
    """

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._copies: dict[Unit, dict[str, Tensor]] = {}

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._copies or self._store.is_resident(unit)

    def copy_streamed(
        self, backend: Backend, ops: Ops, units: Sequence[Unit], reporter: Reporter
    ) -> Tensor:
        """Makes the copies, which takes one pass of the store. Blocks, and returns their memory."""
        streamed = [unit for unit in units if unit not in self]
        memory = backend.alloc(sum(self_draft_bytes(unit) for unit in streamed))
        address = memory.address
        total_bytes = sum(unit.nbytes for unit in streamed)
        with reporter.progress("Making 4-bit copies", total_bytes, in_bytes=True) as advance:
            for unit in streamed:
                self._copies[unit] = {}
                with self._store.use(unit) as tensors:
                    for name, tensor in tensors.items():
                        copy = _describe_copy(tensor, address)
                        if copy.type == tensor.type:
                            backend.compute.copy(tensor, copy)
                        else:
                            ops.requantize(tensor, copy)
                        self._copies[unit][name] = copy
                        address += _padded_bytes(copy)
                advance(unit.nbytes)
            backend.compute.sync()
        return memory

    @contextmanager
    def use(self, unit: Unit) -> Iterator[dict[str, Tensor]]:
        """Yields the tensors of the unit's copy, or those of the unit itself if it is resident."""
        if unit in self._copies:
            yield self._copies[unit]
        else:
            with self._store.use(unit) as tensors:
                yield tensors

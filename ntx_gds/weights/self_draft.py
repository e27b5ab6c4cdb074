"""A stand-in for a streamed model that is wholly in VRAM, for drafting: 4-bit copies of the streamed units."""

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


def copy_bytes(unit: Unit) -> int:
    return sum(_padded(_copy_at(0, tensor)) for tensor in unit.tensors().values())


def _copy_at(address: int, tensor: Tensor) -> Tensor:
    shrinks = len(tensor.shape) == 2 and tensor.shape[1] % 32 == 0
    shrinks = shrinks and bytes_of(Type.Q4_0, tensor.shape[1]) < tensor.row_bytes
    return Tensor(address, tensor.shape, Type.Q4_0 if shrinks else tensor.type)


def _padded(tensor: Tensor) -> int:
    return round_up(tensor.nbytes, 256)


class SelfDraftWeights:
    """Has the store's resident units from the start, and the others once `copy_streamed` has run."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._copies: dict[Unit, dict[str, Tensor]] = {}

    def __contains__(self, unit: Unit) -> bool:
        return unit in self._copies or self._store.is_resident(unit)

    def copy_streamed(
        self, backend: Backend, ops: Ops, units: Sequence[Unit], reporter: Reporter
    ) -> Tensor:
        """Takes one pass of the store. Returns the memory that it filled."""
        streamed = [unit for unit in units if unit not in self]
        memory = backend.alloc(sum(map(copy_bytes, streamed)))
        address = memory.address
        with reporter.progress(
            "Making 4-bit copies", sum(unit.nbytes for unit in streamed), in_bytes=True
        ) as advance:
            for unit in streamed:
                copies = self._copies[unit] = {}
                with self._store.use(unit) as tensors:
                    for name, tensor in tensors.items():
                        copies[name] = copy = _copy_at(address, tensor)
                        backend.compute.copy(
                            tensor, copy
                        ) if copy.type == tensor.type else ops.requantize(tensor, copy)
                        address += _padded(copy)
                advance(unit.nbytes)
            backend.compute.sync()
        return memory

    @contextmanager
    def use(self, unit: Unit) -> Iterator[dict[str, Tensor]]:
        if unit in self._copies:
            yield self._copies[unit]
        else:
            with self._store.use(unit) as tensors:
                yield tensors

"""Several tensors in one allocation, whose size is known before it is made."""

from collections.abc import Mapping

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.base import Backend
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import round_up

Layout = Mapping[str, tuple[tuple[int, ...], Type]]


def _padded(shape: tuple[int, ...], kind: Type) -> int:
    return round_up(Tensor(0, shape, kind).nbytes, 256)


def arena_bytes(backend: Backend, layout: Layout) -> int:
    return backend.footprint(sum(_padded(*entry) for entry in layout.values()))


def allocate_arena(backend: Backend, layout: Layout) -> dict[str, Tensor]:
    memory = backend.alloc(sum(_padded(*entry) for entry in layout.values()))
    tensors, offset = {}, 0
    for name, (shape, kind) in layout.items():
        tensors[name] = memory.view(offset, shape, kind)
        offset += _padded(shape, kind)
    return tensors

"""A unit is tensors that are used together. It has the same layout in every tier: aligned extents of its files."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ntx_gds.backend.files import ALIGNMENT
from ntx_gds.backend.tensor import Array, Tensor
from ntx_gds.format.gguf_file import TensorInfo
from ntx_gds.sizes import round_up


class Extent(NamedTuple):
    path: Path
    offset: int  # aligned
    nbytes: int  # a multiple of the alignment, unless the file ends first
    at: int  # in the unit's memory; aligned


class Unit:
    def __init__(self, name: str, tensors: Mapping[str, TensorInfo], file_sizes: Mapping[Path, int]) -> None:
        self.name = name
        self.extents: list[Extent] = []
        self._tensors: dict[str, Tensor] = {}  # with addresses from the start of the unit
        self.nbytes = 0
        for key, info in sorted(tensors.items(), key=lambda item: (item[1].path, item[1].offset)):
            start = info.offset - info.offset % ALIGNMENT
            last = self.extents[-1] if self.extents else None
            if last and last.path == info.path and start <= last.offset + last.nbytes:
                start, self.nbytes = last.offset, self.extents.pop().at
            end = round_up(info.offset + info.nbytes, ALIGNMENT)
            self.extents.append(Extent(info.path, start, min(end, file_sizes[info.path]) - start, self.nbytes))
            self._tensors[key] = Tensor(self.nbytes + info.offset - start, info.shape, info.type)
            self.nbytes += end - start

    def tensors(self, address: int = 0) -> dict[str, Tensor]:
        """Views of a copy of the unit that starts at `address`."""
        return {key: Tensor(address + at, shape, kind) for key, (at, shape, kind) in self._tensors.items()}

    def device_ranges(self, memory: Tensor) -> list[tuple[Path, int, int, Tensor]]:
        """The reads that make a copy of the unit at the start of `memory`."""
        return [(path, offset, n, memory.view(at, (round_up(n, ALIGNMENT),))) for path, offset, n, at in self.extents]

    def host_ranges(self, memory: Array) -> list[tuple[Path, int, int, Array]]:
        return [(path, offset, nbytes, memory[at:]) for path, offset, nbytes, at in self.extents]

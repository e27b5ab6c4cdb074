"""A unit is tensors that are used together. It has the same layout in every tier: aligned extents of its files."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from ntx_gds.arrays import Array
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.modelfile.gguf_file import TensorInfo
from ntx_gds.sizes import round_up

_CUT_TENSORS = 3  # the largest of a unit, which parts are made of


class Extent(NamedTuple):
    path: Path
    offset: int  # aligned
    nbytes: int  # a multiple of the alignment, unless the file ends first
    at: int  # in the unit's memory; aligned


class Unit:
    def __init__(
        self, name: str, tensors: Mapping[str, TensorInfo], file_sizes: Mapping[Path, int]
    ) -> None:
        self.name, self._infos, self._file_sizes = name, tensors, file_sizes
        self._cuts: dict[int, tuple[Unit | None, Unit | None]] = {}
        self.extents: list[Extent] = []
        self._tensors: dict[str, Tensor] = {}  # with addresses from the start of the unit
        self.nbytes = 0
        for key, info in sorted(tensors.items(), key=lambda item: (item[1].path, item[1].offset)):
            start = info.offset - info.offset % ALIGNMENT
            last = self.extents[-1] if self.extents else None
            if last and last.path == info.path and start <= last.offset + last.nbytes:
                start, self.nbytes = last.offset, self.extents.pop().at
            end = round_up(info.offset + info.nbytes, ALIGNMENT)
            self.extents.append(
                Extent(info.path, start, min(end, file_sizes[info.path]) - start, self.nbytes)
            )
            self._tensors[key] = Tensor(self.nbytes + info.offset - start, info.shape, info.type)
            self.nbytes += end - start

    @cached_property
    def parts(self) -> list["Unit"]:
        """Every choice of its largest tensors."""
        keys = sorted(self._infos, key=lambda key: -self._infos[key].nbytes)[:_CUT_TENSORS]
        return [
            self._part(chosen)
            for count in range(len(keys))
            for chosen in combinations(keys, count + 1)
        ]

    def cut(self, most: int) -> tuple["Unit | None", "Unit | None"]:
        """Its largest part of up to `most` bytes, and the rest. Either may be all of it."""
        if self.nbytes <= most:
            return self, None
        if most not in self._cuts:
            part = max(
                (each for each in self.parts if each.nbytes <= most),
                key=lambda each: each.nbytes,
                default=None,
            )
            self._cuts[most] = (
                part,
                self._part(self._infos.keys() - part._infos.keys()) if part else self,
            )
        return self._cuts[most]

    def _part(self, keys: Iterable[str]) -> "Unit":
        return Unit(self.name, {key: self._infos[key] for key in keys}, self._file_sizes)

    def tensors(self, address: int = 0) -> dict[str, Tensor]:
        """Views of a copy of the unit that starts at `address`."""
        return {
            key: Tensor(address + at, shape, kind)
            for key, (at, shape, kind) in self._tensors.items()
        }

    def device_ranges(
        self, memory: Tensor, span: range | None = None
    ) -> list[tuple[Path, int, int, Tensor]]:
        """The reads that make a copy of the unit, or of an aligned span of it, at the start of `memory`."""
        span, reads = span or range(self.nbytes), []
        for path, offset, nbytes, at in self.extents:
            start = max(at, span.start)
            if (size := min(at + nbytes, span.stop) - start) > 0:
                reads.append(
                    (
                        path,
                        offset + start - at,
                        size,
                        memory.view(start, (round_up(size, ALIGNMENT),)),
                    )
                )
        return reads

    def host_ranges(self, memory: Array) -> list[tuple[Path, int, int, Array]]:
        return [(path, offset, nbytes, memory[at:]) for path, offset, nbytes, at in self.extents]

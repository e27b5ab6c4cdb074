"""The source text of a kernel: the files in kernels/, its parameters, and code books from the `gguf` package."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath

import gguf.quants
import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.paths import shipped

_GRID_OWNERS = {kind: kind for kind in Type if kind.name.startswith(("IQ1", "IQ2", "IQ3"))} | {
    Type.IQ1_M: Type.IQ1_S
}


@dataclass(frozen=True)
class Kernel:
    """The entry point in kernels/<folder>/<name>.cu, specialised. No two folders use the same name."""

    name: str
    threads: int
    shared_bytes: int = 0  # dynamic
    formats: tuple[Type, ...] = ()  # known to it as A, B and C
    constants: tuple[tuple[str, int], ...] = ()

    def __getitem__(self, constant: str) -> int:
        return dict(self.constants)[constant]

    def source(self) -> str:
        constants = {
            "THREADS": self.threads,
            "SHARED_BYTES": self.shared_bytes,
            **dict(self.constants),
        }
        lines = [f"constexpr int {name} = {int(value)};" for name, value in constants.items()]
        for alias, kind in zip("ABC", self.formats + self.formats[:1] * 2, strict=False):
            lines += [f'#include "quant/{kind.name.lower()}.cuh"', f"using {alias} = {kind.name};"]
        return "\n".join([*lines, f'#include "{_kernel_paths()[self.name]}"', ""])

    def headers(self) -> Mapping[str, str]:
        """All that `source` may include, by name."""
        owners = sorted({_GRID_OWNERS[kind] for kind in self.formats if kind in _GRID_OWNERS})
        return _files() | {
            f"grids/{owner.name.lower()}.cuh": _grid_header(owner) for owner in owners
        }


def grid_bytes(kind: Type) -> int:
    """The static shared memory that a format takes."""
    return _grid_words(_GRID_OWNERS[kind]).nbytes if kind in _GRID_OWNERS else 0


@cache
def _files() -> dict[str, str]:
    folder = shipped("kernels")
    return {
        path.relative_to(folder).as_posix(): path.read_text()
        for path in sorted(folder.rglob("*.cu*"))
    }


@cache
def _kernel_paths() -> dict[str, str]:
    """Maps each kernel's name to its file under kernels/."""
    return {PurePosixPath(path).stem: path for path in _files() if path.endswith(".cu")}


@cache
def _grid_words(kind: Type) -> Array:
    codec = getattr(gguf.quants, kind.name)
    codec.init_grid()
    entries = codec.grid.reshape(codec.grid_shape)
    if kind == Type.IQ1_S:  # two trits to a byte, as quant/iq1_s.cuh reads them
        entries = (entries[:, :4] + 1) + 16 * (entries[:, 4:] + 1)
    return np.ascontiguousarray(entries, np.uint8).view(np.uint32).reshape(-1)


def _grid_header(kind: Type) -> str:
    words = ", ".join(f"{word}u" for word in _grid_words(kind))
    return f"#pragma once\n__device__ const unsigned {kind.name}_GRID[] = {{{words}}};\n"

"""Assembles a kernel's source from the files in kernels/, its constants, and gguf's codebooks."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import PurePosixPath

import gguf.quants
import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.cuda.structs import StructLayout, struct_bodies
from ntx_gds.paths import shipped_dir

_INCLUDE = re.compile(r'^#include "(.+?)"', re.MULTILINE)
_FORMAT_ALIASES = ("A", "B", "C")
# NVRTC has no <stddef.h>.
_OFFSETOF = """\
#ifndef offsetof
#ifdef __CUDACC_RTC__
#define offsetof(type, field) __INTADDR__(&((type*)0)->field)
#else
#define offsetof(type, field) __builtin_offsetof(type, field)
#endif
#endif"""


@dataclass(frozen=True)
class Kernel:
    """The entry point in kernels/<folder>/<name>.cu, with its launch configuration and constants.

    No two folders use the same name. Each distinct `Kernel` is compiled separately.
    """

    name: str
    threads: int  # per block
    shared_bytes: int = 0  # of dynamic shared memory, per block
    formats: tuple[Type, ...] = ()  # The source knows these weight types as A, B and C.
    constants: tuple[tuple[str, int], ...] = ()

    @cached_property
    def constexprs(self) -> Mapping[str, int]:
        """Returns the compile-time constants that the source sees, by name."""
        return {"THREADS": self.threads, "SHARED_BYTES": self.shared_bytes, **dict(self.constants)}

    @cached_property
    def args(self) -> StructLayout:
        """Returns the layout of `struct Args`, the kernel's one parameter."""
        return read_struct(_kernel_paths()[self.name], "Args", self.constexprs)

    @cached_property
    def digest(self) -> str:
        """Returns a hash of `source` and `headers`."""
        digests = [_digest_of(text) for text in self.headers().values()]
        return hashlib.sha256("".join([self.source(), *digests]).encode()).hexdigest()

    def source(self) -> str:
        """Returns the translation unit to compile. It includes files from `headers`."""
        lines = [f"constexpr int {name} = {int(value)};" for name, value in self.constexprs.items()]
        if self.formats:
            for index, alias in enumerate(_FORMAT_ALIASES):
                dtype = self.formats[index] if index < len(self.formats) else self.formats[0]
                lines.append(f'#include "quant/{dtype.name.lower()}.cuh"')
                lines.append(f"using {alias} = {dtype.name};")
        lines.append(f'#include "{_kernel_paths()[self.name]}"')
        lines.append(_OFFSETOF)
        lines.extend(self.args.assertions())
        return "\n".join(lines) + "\n"

    def headers(self) -> Mapping[str, str]:
        """Returns the text of every file that `source` may include, by name."""
        headers = dict(_files())
        owners = {_grid_owner(dtype) for dtype in self.formats if _has_grid(dtype)}
        for owner in sorted(owners):
            headers[f"grids/{owner.name.lower()}.cuh"] = _grid_header(owner)
        return headers


class NestedStruct:
    """A struct that kernels have among their arguments. Its header is read at the first use."""

    def __init__(self, path: str, name: str) -> None:
        self._path = path
        self._name = name

    @cached_property
    def _layout(self) -> StructLayout:
        return read_struct(self._path, self._name, {})

    def pack(self, /, **fields: object) -> bytes:
        """Returns the struct's bytes. structs.py says what each kind of field takes."""
        return self._layout.pack(fields)


def read_struct(path: str, name: str, constants: Mapping[str, int]) -> StructLayout:
    """Parses a struct that a file under kernels/ declares or includes."""
    files = _files()
    bodies: dict[str, str] = {}
    paths = [path]
    for current in paths:  # The list grows as includes are found.
        bodies.update(struct_bodies(files[current]))
        for included in _INCLUDE.findall(files[current]):
            if included in files and included not in paths:
                paths.append(included)
    return StructLayout(name, bodies, constants)


def grid_bytes(formats: tuple[Type, ...]) -> int:
    """Returns the static shared memory that the codebooks (ggml's grids) of these types take."""
    return sum(_grid_words(_grid_owner(dtype)).nbytes for dtype in set(formats) if _has_grid(dtype))


@cache
def _files() -> dict[str, str]:
    folder = shipped_dir("kernels")
    paths = sorted([*folder.rglob("*.cu*"), *folder.glob("cores/*.h"), *folder.glob("disk/*.h")])
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


@cache
def _digest_of(header: str) -> str:
    """Hashes a header's text once, since all kernels have the same headers."""
    return hashlib.sha256(header.encode()).hexdigest()


@cache
def _kernel_paths() -> dict[str, str]:
    """Maps each kernel's name to its file under kernels/."""
    return {PurePosixPath(path).stem: path for path in _files() if path.endswith(".cu")}


def _has_grid(dtype: Type) -> bool:
    return dtype.name.startswith(("IQ1", "IQ2", "IQ3"))


def _grid_owner(dtype: Type) -> Type:
    """Returns the type after which this type's code book is named."""
    return Type.IQ1_S if dtype == Type.IQ1_M else dtype


@cache
def _grid_words(dtype: Type) -> Array:
    codec = getattr(gguf.quants, dtype.name)
    codec.init_grid()
    entries = codec.grid.reshape(codec.grid_shape)
    if dtype == Type.IQ1_S:  # Two trits share a byte, as quant/iq1_s.cuh reads them.
        low_nibbles = entries[:, :4] + 1
        high_nibbles = entries[:, 4:] + 1
        entries = low_nibbles + 16 * high_nibbles
    return np.ascontiguousarray(entries, np.uint8).view(np.uint32).reshape(-1)


@cache
def _grid_header(dtype: Type) -> str:
    words = ", ".join(f"{word}u" for word in _grid_words(dtype))
    return f"#pragma once\n__device__ const unsigned {dtype.name}_GRID[] = {{{words}}};\n"

"""Finds and loads the C library, of which there is one build for each instruction set.

A wheel's libraries were built with it. A checkout's sources can change, so there each library has
their digest in its name, and a stale one is never found. The build and tools/start.py import this
file, so it uses only the standard library.
"""

import ctypes
import enum
import hashlib
import platform
import shlex
from functools import cache
from pathlib import Path
from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.paths import shipped_dir

LIBRARY_DIR = Path(__file__).resolve().parent / "_lib"
_PACKAGE = Path(__file__).resolve().parents[1]
# A library depends on the C code, and on the build's flags and generated headers.
_SOURCE_PATTERNS = ("kernels/**/*.[ch]", "tools/native/*.py")
_DIGEST_LENGTH = 16

# Each function's name has its result's type, and those of its arguments.
Signatures = dict[str, tuple[Any, list[Any]]]


class InstructionSet(enum.StrEnum):
    """Names a build of the library. The members are in order of speed, the fastest first."""

    AVX512 = "avx512"  # x86-64-v4 with VNNI and VBMI
    AVX2 = "avx2"  # x86-64-v3
    PORTABLE = "portable"


def built_instruction_sets(machine: str) -> list[InstructionSet]:
    """Lists the builds for an architecture, which is named as by `platform.machine()`."""
    if machine == "x86_64":
        return list(InstructionSet)
    return [InstructionSet.PORTABLE]


def supported_instruction_sets() -> list[InstructionSet]:
    """Lists the builds that this processor and its operating system can run, the best first."""
    return [each for each in built_instruction_sets(platform.machine()) if _is_supported(each)]


def load_library(instruction_set: InstructionSet | None = None) -> ctypes.CDLL:
    """Returns the library for an instruction set, by default the best that this processor has.

    Each library is loaded once, and its callers share the object.
    """
    if instruction_set is None:
        return _load(supported_instruction_sets()[0])
    supported = supported_instruction_sets()
    if instruction_set not in supported:
        raise NtxError(
            f"This processor cannot run the {instruction_set} kernels. "
            f"Choose one of: {', '.join(supported)}."
        )
    return _load(instruction_set)


def declare_functions(library: ctypes.CDLL, signatures: Signatures) -> None:
    """Tells ctypes the types of some of a library's functions."""
    for name, (result_type, argument_types) in signatures.items():
        function = getattr(library, name)
        function.restype = result_type
        function.argtypes = argument_types


def library_name(instruction_set: InstructionSet, digest: str = "") -> str:
    """Returns a library's file name. In a wheel, it has no digest."""
    if digest:
        return f"{instruction_set}-{digest}.so"
    return f"{instruction_set}.so"


def sources_digest(checkout: Path) -> str:
    """Returns a digest of all that the libraries are built from, wherever the checkout is."""
    digest = hashlib.sha256()
    paths = sorted(path for pattern in _SOURCE_PATTERNS for path in checkout.glob(pattern))
    for path in paths:
        if not path.name.startswith("."):  # Editors keep their locks and backups in such files.
            digest.update(f"{path.relative_to(checkout)}\0".encode())
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def stale_libraries(checkout: Path) -> dict[InstructionSet, Path]:
    """Returns the paths of the libraries that a checkout needs and does not have."""
    folder = checkout / LIBRARY_DIR.relative_to(_PACKAGE.parent)
    digest = sources_digest(checkout)
    stale = {}
    for instruction_set in built_instruction_sets(platform.machine()):
        path = folder / library_name(instruction_set, digest)
        if not path.exists():
            stale[instruction_set] = path
    return stale


@cache
def _is_supported(instruction_set: InstructionSet) -> bool:
    if instruction_set == InstructionSet.PORTABLE:
        return True
    can_run = _load(InstructionSet.PORTABLE)[f"can_run_{instruction_set}"]
    can_run.restype = ctypes.c_bool
    return bool(can_run())


@cache
def _load(instruction_set: InstructionSet) -> ctypes.CDLL:
    root = shipped_dir("kernels").parent
    if root == _PACKAGE:
        path = LIBRARY_DIR / library_name(instruction_set)
        missing = f"The CPU kernels are missing: there is no {path}."
        remedy = "Install ntx-gds again."
    else:
        path = LIBRARY_DIR / library_name(instruction_set, sources_digest(root))
        missing = f"The CPU kernels in {root} are not built, or their sources have changed since."
        install = shlex.join(["pip", "install", "-e", str(root)])
        remedy = f"Build them with `{install}`, or start with tools/start.py."

    if not path.exists():
        raise NtxError(f"{missing} {remedy}")
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise NtxError(
            f"Cannot load the CPU kernels: {error}. If the file is damaged or was built for "
            f"another architecture, delete {LIBRARY_DIR}. {remedy}"
        ) from error

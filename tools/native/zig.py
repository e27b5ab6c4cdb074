"""Compiles the libraries with `zig cc`, which brings its own linker and C headers."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ntx_gds.errors import NtxError
from ntx_gds.native.library import InstructionSet
from tools.native.sources import LANGUAGE_FLAGS, c_sources, prepare_includes

OLDEST_GLIBC = "2.28"
# No library depends on the processor that builds it, since a wheel may run on another.
_CPU_MODELS = {
    InstructionSet.AVX512: "x86_64_v4+avx512vnni+avx512vbmi",
    InstructionSet.AVX2: "x86_64_v3",
    InstructionSet.PORTABLE: "baseline",
}
_ZIG_ARCHITECTURES = {"ppc64le": "powerpc64le"}  # Zig calls the others what Linux calls them.
_LIBRARY_FLAGS = (
    "-O3",
    "-g0",
    "-shared",
    "-fPIC",
    "-Wl,-Bsymbolic",  # A function of the same name in another library must not replace ours.
    "-Wl,-z,defs",
    "-lm",
)


def compile_libraries(
    paths: dict[InstructionSet, Path],
    *,
    machine: str,
    include_dir: Path,
    cache_dir: Path,
    strict: bool = False,
) -> None:
    """Compiles the libraries at the same time. Each appears at its path whole, or not at all.

    Args:
        machine: The architecture to compile for, as `platform.machine()` names it.
        include_dir: The folder that receives the generated headers.
        cache_dir: The folder for all of zig's own files.
        strict: Makes warnings errors.
    """
    architecture = _ZIG_ARCHITECTURES.get(machine, machine)
    command = [str(_find_zig()), "cc", "-target", f"{architecture}-linux-gnu.{OLDEST_GLIBC}"]
    command += [*LANGUAGE_FLAGS, *prepare_includes(include_dir)]
    command += [*map(str, c_sources()), *_LIBRARY_FLAGS]
    if strict:
        command.append("-Werror")

    with ThreadPoolExecutor() as pool:
        builds = [
            pool.submit(_compile, command, instruction_set, path, cache_dir)
            for instruction_set, path in paths.items()
        ]
    for build in builds:
        sys.stderr.write(build.result())


def _find_zig() -> Path:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise NtxError(
            "Building the CPU kernels needs the package ziglang. "
            "Install it with `pip install ziglang`, or run tools/check.py."
        )
    return Path(package.origin).with_name("zig")


def _compile(
    command: list[str], instruction_set: InstructionSet, path: Path, cache_dir: Path
) -> str:
    """Compiles one library, and returns the compiler's warnings."""
    caches = {"ZIG_GLOBAL_CACHE_DIR": str(cache_dir), "ZIG_LOCAL_CACHE_DIR": str(cache_dir)}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, f"{instruction_set}.so")
        process = subprocess.run(
            [*command, f"-mcpu={_CPU_MODELS[instruction_set]}", "-o", partial],
            env=os.environ | caches,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode != 0:
            raise NtxError(
                f"zig cc could not build the {instruction_set} kernels "
                f"(exit status {process.returncode}):\n{process.stderr.rstrip()}"
            )
        partial.replace(path)
    return process.stderr

"""Builds the CPU kernels whenever hatchling builds a wheel or an editable install."""

import platform
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # Hatchling loads this file by path.

from ntx_gds.errors import NtxError
from ntx_gds.native.library import LIBRARY_DIR, built_instruction_sets, library_name
from tools.dev.environment import ROOT, require_supported_system
from tools.native.checkout import update_libraries
from tools.native.zig import OLDEST_GLIBC, compile_libraries


# The number of the base class's type arguments differs between releases of hatchling.
class NativeBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    """Keeps zig's files in a temporary folder, so that a build needs no home folder."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        require_supported_system()
        self._scratch = tempfile.TemporaryDirectory(prefix="ntx-gds-build-")
        folder = Path(self._scratch.name)
        try:
            if version == "editable":
                update_libraries(cache_dir=folder / "zig")
            else:
                _add_libraries(folder, build_data)
        except NtxError as error:
            sys.exit(f"error: {error}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def _add_libraries(folder: Path, build_data: dict[str, Any]) -> None:
    """Builds the libraries in `folder`, and adds them to the wheel."""
    machine = platform.machine()
    paths = {each: folder / library_name(each) for each in built_instruction_sets(machine)}
    compile_libraries(
        paths, machine=machine, include_dir=folder / "include", cache_dir=folder / "zig"
    )

    for path in paths.values():
        build_data["force_include"][str(path)] = str(LIBRARY_DIR.relative_to(ROOT) / path.name)
    # ctypes loads the libraries, so one wheel suits every version of Python.
    build_data["tag"] = f"py3-none-manylinux_{OLDEST_GLIBC.replace('.', '_')}_{machine}"
    build_data["pure_python"] = False

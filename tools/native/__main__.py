"""Builds the checkout's CPU kernels into ntx_gds/native/_lib, unless they are up to date."""

import argparse
import sys
import tempfile
from pathlib import Path

from ntx_gds.errors import NtxError
from ntx_gds.native.library import LIBRARY_DIR, built_instruction_sets, library_name
from ntx_gds.paths import cache_dir
from tools.native.checkout import update_libraries
from tools.native.zig import compile_libraries

_CHECKED_MACHINES = ("x86_64", "aarch64")


def check_warnings(zig_cache: Path) -> None:
    """Compiles every library with warnings as errors, and throws the results away."""
    with tempfile.TemporaryDirectory() as folder:
        for machine in _CHECKED_MACHINES:
            instruction_sets = built_instruction_sets(machine)
            compile_libraries(
                {each: Path(folder, library_name(each)) for each in instruction_sets},
                machine=machine,
                include_dir=LIBRARY_DIR / "checked",  # Zig's cache needs the same path each time.
                cache_dir=zig_cache,
                strict=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.native", description=__doc__)
    parser.add_argument(
        "--check",
        action="store_true",
        help=f"only check that they compile with no warning for {' and '.join(_CHECKED_MACHINES)}",
    )
    arguments = parser.parse_args()

    zig_cache = cache_dir() / "zig"
    try:
        if arguments.check:
            check_warnings(zig_cache)
        else:
            update_libraries(zig_cache)
    except NtxError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

"""Builds the checkout's CPU kernels into ntx_gds/native/_lib, unless they are up to date."""

import argparse
import sys

from ntx_gds.errors import NtxError
from ntx_gds.paths import cache_dir
from tools.native.checkout import update_libraries


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.native", description=__doc__)
    parser.parse_args()
    try:
        update_libraries(cache_dir() / "zig")
    except NtxError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

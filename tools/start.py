"""Runs `ntx-gds` with the given arguments, after setting up .venv if it is missing or stale.

It also builds the CPU kernels again if their sources have changed.

usage: python3 tools/start.py ARGS...

This file uses only the standard library, and syntax that Python 3.7 can parse.
"""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools.dev.environment import (
    ROOT,
    cuda_extra,
    driver_cuda_version,
    prepare,
    rebuild_stale_kernels,
    require_supported_system,
)

_INTERRUPTED_STATUS = 130  # Shells report 128 + SIGINT.


def main() -> None:
    require_supported_system()
    venv = ROOT / ".venv"
    try:
        gpu_extra, reason = cuda_extra(driver_cuda_version())
        extras = f"{gpu_extra},serve" if gpu_extra else "serve"
        prepare(venv, extras, reason)
        rebuild_stale_kernels(venv)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_STATUS)
    program = venv / "bin" / "ntx-gds"
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()

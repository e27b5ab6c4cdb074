"""`python3 tools/start.py ARGS...` runs `ntx-gds ARGS...`, after setting up .venv if need be."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools.dev.environment import (
    ROOT,
    cuda_extra,
    driver_cuda_version,
    prepare,
    require_supported_system,
)


def main() -> None:
    require_supported_system()
    venv = ROOT / ".venv"
    try:
        extra, why = cuda_extra(driver_cuda_version())
        prepare(venv, f"{extra},serve" if extra else "serve", why)
    except KeyboardInterrupt:
        sys.exit(130)
    program = venv / "bin" / "ntx-gds"
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()

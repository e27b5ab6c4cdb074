"""`python3 tools/check.py [PYTEST ARGS...]` sets up .venv-test, then runs ruff, mypy and the tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools.dev.environment import (
    ROOT,
    cuda_extra,
    driver_cuda_version,
    prepare,
    require_supported_system,
    run,
    tell,
)

VENV = ROOT / ".venv-test"
LLAMA_CPP_BUILD = 9222
_TEST_EXTRAS = {"": "test", "cu13": "test,cu13", "cu12": "test-cu12"}


def install_llama_cpp() -> None:
    """Only its own programs go on PATH, not those of the libraries that it brings."""
    prefix = VENV / f"llama.cpp-{LLAMA_CPP_BUILD}"
    done = prefix / "installed"
    if done.exists():
        return
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if not conda:
        tell(
            "There is no micromamba, mamba or conda to install llama.cpp. Unless it is on PATH, its tests will skip."
        )
        return
    shutil.rmtree(prefix, ignore_errors=True)
    package = f"llama.cpp={LLAMA_CPP_BUILD}=cpu*"
    if run(
        [
            conda,
            "create",
            "--yes",
            "--quiet",
            "--prefix",
            prefix,
            "--override-channels",
            "-c",
            "conda-forge",
            package,
        ]
    ):
        tell(
            f"{conda} could not install {package}. Unless llama.cpp is on PATH, its tests will skip."
        )
        return
    for program in prefix.glob("bin/llama-*"):
        link = VENV / "bin" / program.name
        link.unlink(missing_ok=True)
        link.symlink_to(program)
    done.touch()


def passes(*arguments: str) -> bool:
    tell(f"== {' '.join(arguments)}")
    environment = os.environ | {
        "PATH": f"{VENV / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    }
    return (
        subprocess.run(
            [VENV / "bin" / "python", "-m", *arguments], cwd=ROOT, env=environment
        ).returncode
        == 0
    )


def main() -> None:
    require_supported_system()
    extra, why = cuda_extra(driver_cuda_version())
    prepare(VENV, _TEST_EXTRAS[extra], why)
    install_llama_cpp()
    steps = [
        ("tools.dev.dkms_packages",),
        ("ruff", "check"),
        ("ruff", "format", "--check"),
        ("mypy",),
        ("pytest", *sys.argv[1:]),
    ]
    if failed := [" ".join(step) for step in steps if not passes(*step)]:
        sys.exit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()

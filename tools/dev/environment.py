"""Sets up a virtual environment for this checkout.

This file uses only the standard library, and syntax that Python 3.7 can parse. An old Python must
get as far as `require_supported_system`, which tells the user what to install.
"""

from __future__ import annotations  # An old Python cannot evaluate the annotations.

import ctypes
import hashlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# The driver encodes a CUDA version as 1000 * major + 10 * minor.
_CUDA_12 = 12_000
_CUDA_13 = 13_000
_CUDA_SUCCESS = 0


def require_supported_system() -> None:
    """Exits with a message unless this is Linux with a recent enough Python."""
    if sys.version_info < (3, 11):  # noqa: UP036
        version = sys.version.split()[0]
        sys.exit(f"error: ntx-gds needs Python 3.11 or newer, and {sys.executable} is {version}.")
    if not sys.platform.startswith("linux"):
        sys.exit(f"error: ntx-gds runs on Linux only, and this is {sys.platform}.")


def driver_cuda_version() -> int:
    """Returns the newest CUDA version that the NVIDIA driver runs, or 0 without a driver."""
    version = ctypes.c_int(0)
    try:
        libcuda = ctypes.CDLL("libcuda.so.1")
        status = libcuda.cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    if status != _CUDA_SUCCESS:  # A toolkit's stub library loads, but answers with an error.
        return 0
    return version.value


def cuda_extra(version: int) -> tuple[str, str]:
    """Chooses the package's extra for a driver's CUDA version.

    Returns the extra, which is empty for the CPU backend alone, and a sentence with the reason.
    """
    if not version:
        return "", "No NVIDIA driver was found, so this environment has the CPU backend only."
    major = version // 1000
    minor = version % 1000 // 10
    found = f"The NVIDIA driver runs CUDA {major}.{minor}"
    if version < _CUDA_12:
        reason = (
            f"{found}, but the GPU backend needs CUDA 12 (driver 525 or newer). "
            "This environment has the CPU backend only; update the driver and run this again."
        )
        return "", reason
    extra = "cu13" if version >= _CUDA_13 else "cu12"
    return extra, f"{found}, so this environment has the {extra} extra."


def prepare(venv: Path, extras: str, reason: str, pins: Sequence[str] = ()) -> None:
    """Installs the checkout into `venv`, editable, unless it is up to date. Exits on failure.

    `extras` is comma-separated, and `reason` tells the user why they were chosen. `pins` are
    pip's constraints, and must follow from pyproject.toml.

    A stamp file records the state. Its first line says what the venv was made for. Its second is
    the hash of pyproject.toml, which is written only once pip has succeeded.
    """
    stamp = venv / "ntx-gds.stamp"
    identity = f"{extras} {sys.version_info[:2]} {ROOT}"
    project_hash = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp_lines = stamp.read_text().splitlines() if stamp.exists() else []
    is_usable = (venv / "bin" / "python").exists() and (venv / "bin" / "pip").exists()
    if is_usable and stamp_lines == [identity, project_hash]:
        return

    tell(f"Setting up {venv}. {reason}")
    if stamp_lines and stamp_lines[0] != identity:
        # Start afresh: CUDA 12 and 13 wheels overwrite each other, and a venv cannot be moved.
        _create_venv(venv, "--clear")
    elif not is_usable:
        _create_venv(venv)
    stamp.write_text(identity)
    _install_checkout(venv, extras, pins)
    stamp.write_text(f"{identity}\n{project_hash}")


def rebuild_stale_kernels(venv: Path) -> None:
    """Builds the CPU kernels again if their sources have changed, as after `git pull`.

    The compiler is only a build requirement, so this has pip install the checkout again. A failure
    is not fatal: some commands need no kernels, and the others refuse stale ones.
    """
    from ntx_gds.native.library import stale_libraries  # An old Python cannot import this.

    if not stale_libraries(ROOT):
        return
    tell("The CPU kernels are out of date, so pip builds them again.")
    if _pip_install(venv, "--no-deps", "--editable", str(ROOT)) != 0:
        tell("warning: pip could not build the CPU kernels; its reason is above.")


def tell(message: str) -> None:
    """Prints a message to stderr at once."""
    print(message, file=sys.stderr, flush=True)


def run(command: list[str | Path]) -> int:
    """Runs a setup command, and returns its exit status.

    The command reads nothing and writes to stderr. That leaves stdin and stdout to the program
    that the user asked for.
    """
    process = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr.fileno())
    return process.returncode


def _create_venv(venv: Path, *options: str) -> None:
    status = run([sys.executable, "-m", "venv", *options, venv])
    if status != 0:
        sys.exit(
            f"error: cannot create {venv}. "
            "On Debian and Ubuntu, install the package python3-venv first."
        )


def _pip_install(venv: Path, *options: str) -> int:
    python = venv / "bin" / "python"
    return run([python, "-m", "pip", "install", "--disable-pip-version-check", *options])


def _install_checkout(venv: Path, extras: str, pins: Sequence[str]) -> None:
    target = f"{ROOT}[{extras}]" if extras else str(ROOT)
    options = ["--editable", target]
    if pins:
        constraints = venv / "constraints.txt"
        constraints.write_text("\n".join(pins))
        options += ["--constraint", str(constraints)]
    if _pip_install(venv, *options) != 0:
        sys.exit(
            "error: pip could not install the project; its reason is above. "
            "Run this again once that is fixed."
        )

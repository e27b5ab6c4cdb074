"""Sets up a virtual environment for this checkout. It needs only the standard library."""

from __future__ import annotations  # so that an old Python gets as far as being told so

import ctypes
import hashlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def driver_cuda_version() -> int:
    """The newest CUDA that the NVIDIA driver runs, as 1000 * major + 10 * minor; 0 without a driver."""
    version = ctypes.c_int(0)
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value if status == 0 else 0  # a toolkit's stub library answers with an error


def cuda_extra(version: int) -> tuple[str, str]:
    """The extra for that driver, empty for none, and a sentence that says why."""
    if not version:
        return "", "No NVIDIA driver was found, so this environment has the CPU backend only."
    found = f"The NVIDIA driver runs CUDA {version // 1000}.{version % 1000 // 10}"
    if version < 12_000:
        return "", (
            f"{found}, but the GPU backend needs CUDA 12 (driver 525 or newer). "
            "This environment has the CPU backend only; update the driver and run this again."
        )
    extra = "cu13" if version >= 13_000 else "cu12"
    return extra, f"{found}, so this environment has the {extra} extra."


def prepare(venv: Path, extras: str, why: str) -> None:
    """Installs the checkout, editable, with those comma-separated extras, unless that is done already."""
    stamp = venv / "ntx-gds.stamp"
    identity = f"{extras} {sys.version_info[:2]} {ROOT}"
    project = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    before = stamp.read_text().splitlines() if stamp.exists() else []
    usable = (venv / "bin" / "python").exists() and (venv / "bin" / "pip").exists()
    if usable and before == [identity, project]:
        return
    tell(f"Setting up {venv}. {why}")
    if (
        before and before[0] != identity
    ):  # CUDA 12 and 13 wheels overwrite each other, and a venv cannot move
        _create(venv, "--clear")
    elif not usable:
        _create(venv)
    stamp.write_text(identity)
    target = f"{ROOT}[{extras}]" if extras else str(ROOT)
    if run(
        [
            venv / "bin" / "python",
            "-m",
            "pip",
            "install",
            "--disable-pip-version-check",
            "--editable",
            target,
        ]
    ):
        sys.exit(
            "error: pip could not install the project; its reason is above. Run this again once that is fixed."
        )
    stamp.write_text(f"{identity}\n{project}")


def run(command: list[str | Path]) -> int:
    """Leaves stdin and stdout to the program that the user asked for."""
    return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr.fileno()).returncode


def require_supported_system() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(
            f"error: ntx-gds needs Python 3.11 or newer, and {sys.executable} is {sys.version.split()[0]}."
        )
    if not sys.platform.startswith("linux"):
        sys.exit(f"error: ntx-gds runs on Linux only, and this is {sys.platform}.")


def _create(venv: Path, *options: str) -> None:
    if run([sys.executable, "-m", "venv", *options, venv]):
        sys.exit(
            f"error: cannot create {venv}. On Debian and Ubuntu, install the package python3-venv first."
        )

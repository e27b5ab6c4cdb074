"""Runs the live read, which tries each path from a file to VRAM.

The read runs in a subprocess, `probe_worker`, because cuFile can hang or abort.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.io.reader import IOChoice
from ntx_gds.modelfile.open_file import OpenFile
from ntx_gds.report import Reporter
from ntx_gds.system import nvidia_fs_build
from ntx_gds.system.probe_result import UNFINISHED_READ, ProbeResult, RouteResult

# cuFile goes last, so that the others have reported if it hangs.
ROUTES = ("direct", "buffered", "gds")
_ROOT = Path("/")


def live_read(
    path: Path, *, device: int = 0, timeout_s: float = 14, routes: Sequence[str] = ROUTES
) -> ProbeResult:
    """Reads the file into VRAM on each route, and blocks for `timeout_s` at most.

    Trouble with CUDA or cuFile is reported in the result, never raised. No file is left behind.
    Before asking for `gds`, check that a loaded nvidia_fs has no `NvidiaFsBuild.problem`.
    """
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ProbeResult(error="No NVIDIA driver was found (libcuda.so.1)")
    arguments = [str(path.absolute()), str(device), *routes]
    reports, ending = _run_worker(arguments, timeout_s)
    if not reports:
        return ProbeResult(error=f"Starting CUDA {ending}")
    gpu_report, *route_reports = reports
    if "error" in gpu_report:
        return ProbeResult(error=gpu_report["error"])

    results = {}
    for route, report in zip(routes, route_reports, strict=False):
        results[route] = RouteResult(**report)
    if len(results) < len(routes):
        unfinished_route = routes[len(results)]
        results[unfinished_route] = RouteResult(error=UNFINISHED_READ + ending)
    return ProbeResult(**gpu_report, routes=results)


def choose_io(
    choice: IOChoice, files: Collection[OpenFile], device: int, pci_bus_id: str, reporter: Reporter
) -> IOChoice:
    """Turns the `--io` option into a read path.

    It returns `gds` only if cuFile's counters show DMA from the file system of every file, which
    takes a live read of each. Otherwise `auto` becomes `direct`, and `gds` raises NtxError.
    Nothing is read through an nvidia_fs that was built for another driver, and no result is kept.
    """
    if choice in ("direct", "buffered"):
        return choice
    if choice == "auto" and not _has_dma_route(pci_bus_id):
        return "direct"
    hazard = _nvidia_fs_hazard()
    if hazard and choice == "gds":
        raise NtxError(f"{hazard} Until then, use --io direct.")
    if hazard:
        reporter.warn(f"{hazard} Using O_DIRECT.")
        return "direct"

    file_by_file_system = {file.status.st_dev: file for file in files}
    for file in file_by_file_system.values():
        # The worker reads the file that is open here, whatever has become of its path.
        descriptor_path = Path(f"/proc/{os.getpid()}/fd/{file.descriptor}")
        result = live_read(descriptor_path, device=device, routes=["gds"])
        if result.io_path == "gds":
            continue
        problem = f"GPUDirect Storage does not work for {file.path}: {_why_no_dma(result)}."
        if choice == "gds":
            raise NtxError(f"{problem} Use --io auto, or run `ntx-gds doctor` on the file.")
        reporter.warn(f"{problem} Using O_DIRECT; `ntx-gds doctor` says more.")
        return "direct"
    return "gds"


def _nvidia_fs_hazard() -> str | None:
    """Says why cuFile must not read, and what to do about it. Returns None if it may."""
    if not nvidia_fs_build.is_loaded(_ROOT):
        return None
    build = nvidia_fs_build.read_build(_ROOT)
    if not build.problem:
        return None
    return f"{build.problem} {nvidia_fs_build.KERNEL_LOG_HINT} {build.remedy}"


def _has_dma_route(pci_bus_id: str) -> bool:
    """Returns whether a live read is worth trying: it needs nvidia-fs or published BAR1 memory."""
    has_p2pmem = os.path.exists(_ROOT / f"sys/bus/pci/devices/{pci_bus_id}/p2pmem")
    return has_p2pmem or nvidia_fs_build.is_loaded(_ROOT)


def _why_no_dma(result: ProbeResult) -> str:
    gds = result.routes.get("gds", RouteResult(error=result.error))
    if gds.error:
        return gds.error.rstrip(".")
    if not gds.bytes_match:
        return "cuFile returned wrong bytes"
    counts = ", ".join(f"{name} {count}" for name, count in gds.counters.items())
    return f"cuFile's counters show no DMA ({counts})"


def _run_worker(arguments: list[str], timeout_s: float) -> tuple[list[dict[str, Any]], str]:
    """Returns the objects that the worker printed, and a phrase to explain any missing one."""
    command = [sys.executable, "-B", "-m", "ntx_gds.system.probe_worker", *arguments]
    # The folder catches cufile.log.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        environment = {
            **os.environ,
            "PYTHONPATH": _worker_python_path(),
            "CUFILE_LOGFILE_PATH": f"{folder}/cufile.log",
        }
        worker = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
        )
        try:
            status = worker.wait(timeout_s)
            ending = f"crashed with status {status}"
        except subprocess.TimeoutExpired:
            ending = f"timed out after {timeout_s:.0f} s"
        finally:
            worker.kill()  # Do not wait for it: a process stuck in the driver may never end.

        output.seek(0)
        reports = []
        for line in output:
            # cuFile prints lines of its own, and a kill can cut the last line short.
            if line.startswith(b"{") and line.endswith(b"}\n"):
                reports.append(json.loads(line))
        return reports, ending


def _worker_python_path() -> str:
    """Returns a PYTHONPATH with which the worker finds this package from another folder."""
    package_root = Path(__file__).resolve().parents[2]
    folders = [str(package_root)]
    for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if folder:
            folders.append(os.path.abspath(folder))
    return os.pathsep.join(folders)

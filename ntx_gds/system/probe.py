"""The live read: tries each route from a file to VRAM, in a subprocess, because cuFile can hang or abort."""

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
from ntx_gds.report import Reporter
from ntx_gds.system.probe_result import ProbeResult, RouteResult

ROUTES = ("direct", "buffered", "gds")  # cuFile goes last, so that the others have reported if it hangs


def live_read(path: Path, *, device: int = 0, timeout_s: float = 14, routes: Sequence[str] = ROUTES) -> ProbeResult:
    """Never raises for trouble with CUDA or cuFile, and leaves no file behind."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ProbeResult(error="No NVIDIA driver was found (libcuda.so.1)")
    lines, ending = _run_worker([str(path.absolute()), str(device), *routes], timeout_s)
    if not lines or "error" in lines[0]:
        return ProbeResult(error=lines[0]["error"] if lines else f"Starting CUDA {ending}")
    results = {route: RouteResult(**line) for route, line in zip(routes, lines[1:], strict=False)}
    if len(results) < len(routes):
        results[routes[len(results)]] = RouteResult(error=f"The read {ending}")
    return ProbeResult(**lines[0], routes=results)


def choose_io(choice: IOChoice, files: Collection[Path], device: int, pci_bus_id: str, reporter: Reporter) -> IOChoice:
    """Gives `gds` only when cuFile's counters show DMA from every file system involved."""
    if choice in ("direct", "buffered"):
        return choice
    if choice == "auto" and not _has_dma_route(pci_bus_id):
        return "direct"
    for path in {path.stat().st_dev: path for path in files}.values():
        result = live_read(path, device=device, routes=["gds"])
        if result.io_path != "gds":
            problem = f"GPUDirect Storage does not work for {path}: {_why_not(result)}."
            if choice == "gds":
                raise NtxError(f"{problem} Use --io auto, or run `ntx-gds doctor` on the file.")
            reporter.warn(f"{problem} Using O_DIRECT; `ntx-gds doctor` says more.")
            return "direct"
    return "gds"


def _has_dma_route(pci_bus_id: str) -> bool:
    """Without nvidia-fs or published BAR1 memory there is nothing to probe."""
    return os.path.exists("/proc/driver/nvidia-fs") or os.path.exists(f"/sys/bus/pci/devices/{pci_bus_id}/p2pmem")


def _why_not(result: ProbeResult) -> str:
    route = result.routes.get("gds", RouteResult(error=result.error))
    if route.error:
        return route.error.rstrip(".")
    if not route.bytes_match:
        return "cuFile returned wrong bytes"
    return "cuFile's counters show no DMA (" + ", ".join(f"{key} {n}" for key, n in route.counters.items()) + ")"


def _run_worker(arguments: list[str], timeout_s: float) -> tuple[list[dict[str, Any]], str]:
    """The objects that it printed, and how it ended."""
    package_root = str(Path(__file__).resolve().parents[2])
    paths = [package_root, *map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    command = [sys.executable, "-B", "-m", "ntx_gds.system.probe_worker", *arguments]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:  # cufile.log lands in the folder
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(paths),
            "CUFILE_LOGFILE_PATH": f"{folder}/cufile.log",
        }
        worker = subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL
        )
        try:
            ending = f"crashed with status {worker.wait(timeout_s)}"
        except subprocess.TimeoutExpired:
            ending = f"timed out after {timeout_s:.0f} s"
        finally:
            worker.kill()  # and no wait: a process stuck in the driver may never end
        output.seek(0)
        return [json.loads(line) for line in output if line.startswith(b"{") and line.endswith(b"}\n")], ending

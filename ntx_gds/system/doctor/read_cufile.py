"""NVIDIA's GDS software: the nvidia-fs module, cufile.json, gdscheck and an earlier cufile.log."""

import json
import tempfile
from pathlib import Path
from typing import Any

from ntx_gds.system.doctor.facts import CuFile, NvidiaFs
from ntx_gds.system.doctor.machine import Machine, find
from ntx_gds.system.jsonc import blank_comments

_SWITCHES = (
    "properties.use_pci_p2pdma",
    "block.nvme.use_pci_p2pdma",
    "properties.allow_compat_mode",
    "properties.force_compat_mode",
)
_LOG_SIGNS = {"801": b"errornum: 801", "invalid-value": b"CUDA_ERROR_INVALID_VALUE", "bar1": b"Inc-bar-usage failed"}
_GDSCHECK_TIMEOUT_S = 10


def read_nvidia_fs(machine: Machine) -> NvidiaFs:
    folder = "/proc/driver/nvidia-fs"
    if not machine.exists(folder) and not machine.exists("/sys/module/nvidia_fs"):
        visible = machine.exists("/proc/driver") or machine.exists("/sys/module")
        return NvidiaFs(loaded=False if visible else None, version=machine.module_field("version", "nvidia_fs"))
    modules, stats = machine.text(f"{folder}/modules"), machine.text(f"{folder}/stats")
    counting = machine.number("/sys/module/nvidia_fs/parameters/rw_stats_enabled")
    switch = find(r"^IO stats: (\w+)", stats)
    errors = find(r"^Bar1-map\s*:.*?\berr=(\d+)", stats)
    return NvidiaFs(
        loaded=True,
        version=find(r"(\d+(?:\.\d+)+)", machine.text(f"{folder}/version")),
        nvme_registered=None if modules is None else bool(find(r"^(nvme)\b", modules)),
        counts_reads=switch == "Enabled" if switch else None if counting is None else counting > 0,
        bar1_map_errors=int(errors) if errors else None,
    )


def read_cufile(machine: Machine, working_folder: Path) -> CuFile:
    config, switches = _config(
        machine, working_folder / machine.environ.get("CUFILE_ENV_PATH_JSON", "/etc/cufile.json")
    )
    log = machine.data(working_folder / machine.environ.get("CUFILE_LOGFILE_PATH", "cufile.log"), tail=True)
    signs = None if log is None else [sign for sign, message in _LOG_SIGNS.items() if message in log]
    return CuFile(config, switches, *_gdscheck(machine), log_signs=signs)


def _config(machine: Machine, path: Path) -> tuple[str, dict[str, bool]]:
    text = machine.text(path)
    if text is None:
        return "unreadable" if machine.exists(path) else "missing", {}
    try:
        document = json.loads(blank_comments(text))
    except (ValueError, RecursionError):
        return "invalid", {}
    return "ok", {name: value for name in _SWITCHES if isinstance(value := _lookup(document, name), bool)}


def _lookup(value: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _gdscheck(machine: Machine) -> tuple[str, list[str]]:
    program = machine.program("gdscheck", "/usr/local/cuda/gds/tools")
    if not program:
        return "missing", []
    try:
        with tempfile.TemporaryDirectory() as folder:
            log = f"{folder}/cufile.log"
            output = machine.output([program, "-p"], _GDSCHECK_TIMEOUT_S, cwd=folder, CUFILE_LOGFILE_PATH=log)
    except OSError:
        return "failed", []
    nvme = find(r"^\s*NVMe\s*:(.*)", output)
    if nvme is None:
        return "failed", []
    # Up to GDS 1.15 each route has a row that says Supported; later ones list routes on the NVMe row.
    offered = {
        "nvfs": "nvfs" in nvme or "Supported" in nvme,
        "p2pdma": "p2pdma" in nvme or bool(find(r"^\s*NVMe P2PDMA\s*:\s*(Supported)", output)),
    }
    return "ok", [route for route, is_offered in offered.items() if is_offered]

"""Gathers the facts. The readers run beside the live read, so that everything ends within 20 seconds."""

import os
import stat
import time
from dataclasses import replace
from pathlib import Path

from ntx_gds.errors import NtxError
from ntx_gds.system.doctor.facts import CuFile, Driver, Facts, Gpu, Host, NvidiaFs, Storage
from ntx_gds.system.doctor.machine import Background, Machine
from ntx_gds.system.doctor.privacy import anonymous_probe
from ntx_gds.system.doctor.read_cufile import read_cufile, read_nvidia_fs
from ntx_gds.system.doctor.read_gpu import read_driver, read_gpus, read_nvml
from ntx_gds.system.doctor.read_host import read_host
from ntx_gds.system.doctor.read_storage import read_storage
from ntx_gds.system.doctor.sample import FULL_BYTES, MIN_BYTES, Sample, choose_sample, reads_direct
from ntx_gds.system.probe_result import ProbeResult

_SAMPLE_S = 5
_PROBE_S = 14
_TOTAL_S = 17  # leaves time to start Python, to kill a hung probe and to print
_DRIVER_SIGNS = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg")


def collect(path: Path, device: int, machine: Machine) -> Facts:
    """Blocks for the live read. What has not answered in time is left unknown."""
    start = time.monotonic()
    deadline = start + _TOTAL_S
    real = Background(lambda: _real_path(machine, path)).result(start + _SAMPLE_S)
    if real is None:
        raise NtxError(f"{path} does not answer. Check its mount, or name a path on another file system.")
    nvidia = Background(lambda: _read_nvidia(machine))
    host = Background(lambda: read_host(machine))
    nvidia_fs = Background(lambda: read_nvidia_fs(machine))
    cufile = Background(lambda: read_cufile(machine, _working_folder()))
    storage = Background(lambda: read_storage(machine, real))
    sample, o_direct = Background(lambda: _prepare(machine, real)).result(start + _SAMPLE_S) or (None, None)
    probe = _probe(sample, device, min(_PROBE_S, deadline - time.monotonic())) if sample else None
    gpus, driver = nvidia.result(deadline) or ([], Driver(nvml="failed", nvml_error="the driver did not answer"))
    return Facts(
        device=device,
        gpus=gpus,
        driver=driver,
        storage=replace(storage.result(deadline) or Storage(), o_direct=o_direct),
        host=host.result(deadline) or Host(),
        nvidia_fs=nvidia_fs.result(deadline) or NvidiaFs(),
        cufile=cufile.result(deadline) or CuFile(config="unreadable", gdscheck="failed"),
        probe=probe,
    )


def _real_path(machine: Machine, path: Path) -> Path:
    remedy = "Name a model file, or the folder that will hold your models."
    try:
        real = Path(os.path.realpath(path))
        mode = machine.path(real).stat().st_mode
    except OSError as error:
        raise NtxError(f"cannot examine {path}: {error.strerror}. {remedy}") from None
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
        raise NtxError(f"{path} is neither a file nor a folder. {remedy}")
    return real


def _working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        return Path("/")


def _read_nvidia(machine: Machine) -> tuple[list[Gpu], Driver]:
    nvml = read_nvml(machine)
    return read_gpus(machine, nvml), read_driver(machine, nvml)


def _prepare(machine: Machine, path: Path) -> tuple[Sample | None, bool | None]:
    has_driver = any(map(machine.exists, _DRIVER_SIGNS))
    sample = choose_sample(machine.path(path), FULL_BYTES if has_driver else MIN_BYTES)
    return sample, reads_direct(sample.path) if sample else None


def _probe(sample: Sample, device: int, timeout_s: float) -> ProbeResult:
    from ntx_gds.system.probe import live_read

    try:
        return anonymous_probe(live_read(sample.path, device=device, timeout_s=timeout_s), sample.path)
    finally:
        sample.close()

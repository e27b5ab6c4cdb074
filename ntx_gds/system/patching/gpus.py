"""Reads the loaded driver and the GPUs, and sorts out those that P2PDMA's settings can help."""

import re
from dataclasses import dataclass

from ntx_gds.errors import NtxError
from ntx_gds.sizes import MIB
from ntx_gds.system.doctor import gpu_limits
from ntx_gds.system.doctor.facts import Driver, Gpu
from ntx_gds.system.doctor.machine import Machine as Reader
from ntx_gds.system.doctor.read_gpu import read_driver, read_gpus
from ntx_gds.system.patching.machine import Machine

_SMI_QUERY = ("nvidia-smi", "--query-gpu=pci.bus_id,memory.total", "--format=csv,noheader,nounits")
# A row holds the PCI address and then the VRAM in MiB, which may be something like "[N/A]".
_SMI_ROW = re.compile(r"^([0-9A-Fa-f]+:[0-9A-Fa-f:.]+), *(?:(\d+) *$)?", re.MULTILINE)


@dataclass(frozen=True)
class Survey:
    """Lists the GPUs that can count on a static BAR1, and says of each other one why it cannot."""

    helped: list[Gpu]
    obstacles: list[str]


def loaded_driver(machine: Machine) -> Driver | None:
    """Returns what is known of the loaded driver without NVML, or None if none is loaded."""
    if not machine.text("/proc/driver/nvidia/version").startswith("NVRM version:"):
        return None
    return read_driver(Reader(machine.root), nvml={})


def all_gpus(machine: Machine) -> list[Gpu]:
    """Returns every NVIDIA GPU on the bus, whichever driver has it.

    The VRAM sizes come from nvidia-smi, which needs no extra package and runs inside the root.
    """
    table = ""
    if loaded_driver(machine):  # Otherwise nvidia-smi would load the driver.
        table = machine.query(*_SMI_QUERY) or ""
    listed = []
    for address, vram_mib in _SMI_ROW.findall(table):
        vram_bytes = int(vram_mib) * MIB if vram_mib else None
        listed.append({"address": address, "vram_bytes": vram_bytes})
    return read_gpus(Reader(machine.root), nvml={"gpus": listed})


def survey_gpus(machine: Machine) -> Survey:
    """Judges every GPU by the rule that `doctor` uses."""
    driver = loaded_driver(machine)
    version = driver.version if driver else None
    helped = []
    obstacles = []
    for gpu in all_gpus(machine):
        obstacle = gpu_limits.static_bar1_obstacle(gpu, version)
        if obstacle:
            obstacles.append(f"{obstacle} {gpu_limits.static_bar1_remedy(gpu)}")
        else:
            helped.append(gpu)
    return Survey(helped, obstacles)


def refuse_if_tied_to_proprietary(machine: Machine) -> None:
    """Raises NtxError if the open driver, which every recipe needs, would lose a GPU."""
    driver = loaded_driver(machine)
    if driver and driver.is_open:
        return
    limit = gpu_limits.driver_limit(read_gpus(Reader(machine.root), nvml={}))
    if limit:
        raise NtxError(f"{limit} The recipes are not for that driver, so do without them.")

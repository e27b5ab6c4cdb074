"""The loaded driver, and whether every NVIDIA GPU could start with a static BAR1."""

import re

from ntx_gds.errors import NtxError
from ntx_gds.sizes import MIB, format_size
from ntx_gds.system.doctor.facts import Driver, Gpu
from ntx_gds.system.doctor.machine import Machine as Reader
from ntx_gds.system.doctor.read_gpu import read_driver, read_gpus
from ntx_gds.system.patching.machine import Machine

# PCI device IDs. Ada's, from 0x2600, lie between these two families, and it counts as before Hopper.
_HOPPER = range(0x2300, 0x2400)
_FIRST_BLACKWELL = 0x2900


def loaded_driver(machine: Machine) -> Driver | None:
    if not machine.text("/proc/driver/nvidia/version").startswith("NVRM version:"):
        return None
    return read_driver(Reader(machine.root), {})


def all_gpus(machine: Machine) -> list[Gpu]:
    """Whichever driver has them. VRAM comes from nvidia-smi, which needs no extra package and runs inside the root."""
    query = ("nvidia-smi", "--query-gpu=pci.bus_id,memory.total", "--format=csv,noheader,nounits")
    table = machine.query(*query) if loaded_driver(machine) else None  # or nvidia-smi would load the driver
    rows = re.findall(r"^([0-9A-Fa-f]+:[0-9A-Fa-f:.]+), *(?:(\d+) *$)?", table or "", re.MULTILINE)
    measured = [{"address": address, "vram_bytes": int(mib) * MIB if mib else None} for address, mib in rows]
    return read_gpus(Reader(machine.root), {"gpus": measured})


def is_before_hopper(machine: Machine, gpu: Gpu) -> bool:
    device = Reader(machine.root).number(f"/sys/bus/pci/devices/{gpu.address}/device", 16)
    if device is None:
        raise NtxError(f"The PCI device ID of GPU {gpu.address} is unreadable. Run this on the host.")
    return device < _FIRST_BLACKWELL and device not in _HOPPER


def require_full_bar1(gpu: Gpu) -> None:
    bar1, vram = gpu.bar1_bytes, gpu.vram_bytes
    if not bar1 or not vram:
        raise NtxError(
            f"The {'VRAM' if bar1 else 'BAR1'} size of GPU {gpu.address} is unknown, and a GPU whose BAR1 is smaller "
            "than its VRAM would not start. Run this on the host, once nvidia-smi lists that GPU and its memory."
        )
    if bar1 < vram:
        raise NtxError(
            f"GPU {gpu.address} has {format_size(bar1)} of BAR1 for {format_size(vram)} of VRAM, so it would not "
            "start with these settings. Turn on Resizable BAR and Above 4G Decoding in the firmware, if it can."
        )

"""Reads the loaded driver, and checks that every NVIDIA GPU could start with a static BAR1."""

import re

from ntx_gds.errors import NtxError
from ntx_gds.sizes import MIB, format_size
from ntx_gds.system.doctor.facts import Driver, Gpu
from ntx_gds.system.doctor.machine import Machine as Reader
from ntx_gds.system.doctor.read_gpu import read_driver, read_gpus
from ntx_gds.system.patching.machine import Machine

# These are PCI device IDs. Ada's, from 0x2600, lie between the two, but it counts as before Hopper.
_HOPPER_IDS = range(0x2300, 0x2400)
_MIN_BLACKWELL_ID = 0x2900

_SMI_QUERY = ("nvidia-smi", "--query-gpu=pci.bus_id,memory.total", "--format=csv,noheader,nounits")
# A row holds the PCI address and then the VRAM in MiB, which may be something like "[N/A]".
_SMI_ROW = re.compile(r"^([0-9A-Fa-f]+:[0-9A-Fa-f:.]+), *(?:(\d+) *$)?", re.MULTILINE)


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


def is_before_hopper(machine: Machine, gpu: Gpu) -> bool:
    """Returns whether the GPU's compute capability is below 9, judging by its PCI device ID."""
    reader = Reader(machine.root)
    device_id = reader.number(f"/sys/bus/pci/devices/{gpu.address}/device", base=16)
    if device_id is None:
        raise NtxError(
            f"The PCI device ID of GPU {gpu.address} is unreadable. Run this on the host."
        )
    return device_id < _MIN_BLACKWELL_ID and device_id not in _HOPPER_IDS


def require_full_bar1(gpu: Gpu) -> None:
    """Raises NtxError unless the GPU's BAR1 is known to cover its VRAM."""
    if not gpu.bar1_bytes or not gpu.vram_bytes:
        unknown = "VRAM" if gpu.bar1_bytes else "BAR1"
        raise NtxError(
            f"The {unknown} size of GPU {gpu.address} is unknown, and a GPU whose BAR1 is smaller "
            "than its VRAM would not start. "
            "Run this on the host, once nvidia-smi lists that GPU and its memory."
        )
    if gpu.bar1_bytes < gpu.vram_bytes:
        raise NtxError(
            f"GPU {gpu.address} has {format_size(gpu.bar1_bytes)} of BAR1 for "
            f"{format_size(gpu.vram_bytes)} of VRAM, so it would not start with these settings. "
            "Turn on Resizable BAR and Above 4G Decoding in the firmware, if it can."
        )

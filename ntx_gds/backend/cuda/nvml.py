"""Asks NVML how much VRAM is in use. CUDA cannot say what its own context costs, but NVML can."""

import os
from dataclasses import dataclass

from ntx_gds.sizes import MIB

_ASSUMED_CONTEXT_BYTES = 640 * MIB


@dataclass(frozen=True)
class VramUsage:
    """The bytes in use on one GPU. A count that is not known is 0."""

    total: int = 0
    own: int = 0  # This process's share is not known in most containers.


def vram_usage(pci_bus_id: str) -> VramUsage:
    import pynvml

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        own = sum(process.usedGpuMemory or 0 for process in processes if process.pid == os.getpid())
        return VramUsage(total=pynvml.nvmlDeviceGetMemoryInfo(handle).used, own=own)
    except pynvml.NVMLError:
        return VramUsage()


def context_bytes(before: VramUsage, after: VramUsage) -> int:
    """Returns the size of a CUDA context, from the usage before and after it was started."""
    if after.own:
        return after.own
    growth = after.total - before.total  # Other processes may have changed the total too.
    is_plausible = 0 < growth < 2 * _ASSUMED_CONTEXT_BYTES
    return growth if is_plausible else _ASSUMED_CONTEXT_BYTES

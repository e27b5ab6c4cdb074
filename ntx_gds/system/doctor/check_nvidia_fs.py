"""Checks of the nvidia-fs route."""

from ntx_gds.system.doctor.check_gpu import RESIZE_BAR1
from ntx_gds.system.doctor.check_storage import NETWORK_FILE_SYSTEMS
from ntx_gds.system.doctor.facts import Facts
from ntx_gds.system.doctor.finding import Finding


def module(facts: Facts) -> Finding:
    state = facts.nvidia_fs
    if state.loaded is None:
        return Finding("unknown", "The loaded modules are unreadable.")
    if state.loaded:
        return Finding("pass", f"nvidia_fs {state.version} is loaded." if state.version else "nvidia_fs is loaded.")
    detail = f"nvidia_fs {state.version} is installed but not loaded." if state.version else "nvidia_fs is not loaded."
    first = "Install the open kernel modules first. " if facts.driver.is_open is False else ""
    load = "Run `modprobe nvidia_fs`." if state.version else "Install nvidia-fs, then run `modprobe nvidia_fs`."
    return Finding("fail", detail, first + load)


def nvme_hooks(facts: Facts) -> Finding:
    if facts.storage.fs_type in NETWORK_FILE_SYSTEMS:
        return Finding("skip", "A network file system does not use the nvme driver.")
    if facts.nvidia_fs.nvme_registered:
        return Finding("pass", "The nvme driver is registered with nvidia_fs.")
    if facts.host.nvme_nvfs_hooks and facts.nvidia_fs.nvme_registered is None:
        return Finding("pass", "The nvme driver has the nvfs_dma hooks.")
    if facts.host.nvme_nvfs_hooks:
        detail = "The nvme driver has the nvfs_dma hooks, but is not registered with nvidia_fs."
        return Finding("fail", detail, "Reload nvidia_fs; if that fails, match its version to the nvme driver's.")
    if facts.host.nvme_nvfs_hooks is None and facts.nvidia_fs.nvme_registered is None:
        return Finding("unknown", "The kernel's symbols are unreadable.")
    fix = "Install the patched nvme driver from DOCA or MLNX_OFED, rebuild the initramfs and reboot; or use P2PDMA."
    return Finding("fail", "No nvme driver with the nvfs_dma hooks is loaded; the stock one lacks them.", fix)


def statistics(facts: Facts) -> Finding:
    state = facts.nvidia_fs
    if not state.loaded:
        return Finding("skip", "nvidia_fs is not loaded.")
    if state.bar1_map_errors:
        fix = f"On a supported GPU, register smaller buffers or enlarge BAR1. {RESIZE_BAR1}"
        return Finding("warn", f"nvidia_fs failed to map GPU memory {state.bar1_map_errors} times.", fix)
    if state.counts_reads is None:
        return Finding("unknown", "nvidia_fs's statistics are unreadable.")
    counting = "on" if state.counts_reads else "off (rw_stats_enabled=0), which DMA does not need"
    return Finding("pass", f"nvidia_fs reports no mapping error. Its read counters are {counting}.")

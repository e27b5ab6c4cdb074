"""Checks of the PCI P2PDMA route."""

import re

from ntx_gds.sizes import format_size
from ntx_gds.system.doctor.check_gpu import RESIZE_BAR1, bar1_too_small, is_consumer
from ntx_gds.system.doctor.check_host import is_set
from ntx_gds.system.doctor.check_keys import config_fix
from ntx_gds.system.doctor.check_storage import NETWORK_FILE_SYSTEMS, without_block_device
from ntx_gds.system.doctor.facts import Facts, version_numbers
from ntx_gds.system.doctor.finding import NO_CUDA, NO_DRIVER, NO_GPU, Finding

_LISTED_GPUS = re.compile(r"\b(A100|A40|L4|L40S|H100|H200|B[123]00)\b")
_FIRST_DRIVER = (565,)
_FIRST_CUDA = 12080
_FIRST_KERNEL = (6, 2)
_REFCOUNT_KERNEL = (6, 15)
_REFCOUNT_FIXED = (595,)
_RAID_KERNEL = (7, 1)


def listed_gpu(facts: Facts) -> Finding:
    gpu = facts.gpu
    if not gpu:
        return NO_GPU
    if is_consumer(gpu):
        return Finding("skip", "See gpu-class.")
    if not gpu.name:
        return Finding("unknown", "The GPU's product name is unreadable.")
    if _LISTED_GPUS.search(gpu.name):
        return Finding("pass", "NVIDIA lists this GPU for P2PDMA.")
    return Finding("warn", "NVIDIA lists only A100, A40, L4, L40S, H100, H200 and B100 to B300 for P2PDMA.")


def bar1_covers_vram(facts: Facts) -> Finding:
    gpu = facts.gpu
    if not gpu:
        return NO_GPU
    if gpu.bar1_bytes is None or gpu.vram_bytes is None:
        return Finding("unknown", "The size of BAR1 or of VRAM is unreadable.")
    sizes = f"BAR1 ({format_size(gpu.bar1_bytes)}) %s VRAM ({format_size(gpu.vram_bytes)})."
    if not bar1_too_small(gpu):
        return Finding("pass", sizes % "covers")
    fix = RESIZE_BAR1
    if gpu.bar1_max_bytes and gpu.bar1_max_bytes < gpu.vram_bytes:
        fix = f"This card offers at most {format_size(gpu.bar1_max_bytes)}, so use the nvidia-fs route."
    return Finding("fail", sizes % "is smaller than", f"{fix} Do not set RMForceStaticBar1=1: the GPU would not start.")


def local_drive(facts: Facts) -> Finding:
    storage, other_route = facts.storage, "Use one local NVMe drive, or the nvidia-fs route."
    if storage.fs_type in NETWORK_FILE_SYSTEMS or any(drive.transport == "rdma" for drive in storage.drives):
        return Finding("fail", "The storage is remote.", other_route)
    if finding := without_block_device(facts):
        return finding
    if "raid0" not in storage.layers:
        return Finding("pass", "Local storage without md RAID0.")
    if version_numbers(facts.host.kernel) >= _RAID_KERNEL:
        return Finding("warn", "NVIDIA's sources disagree on P2PDMA through md RAID0 from Linux 7.1.", other_route)
    return Finding("fail", "P2PDMA does not pass through md RAID0 before Linux 7.1.", other_route)


def kernel(facts: Facts) -> Finding:
    fix = "Boot Linux 6.2 or newer built with CONFIG_PCI_P2PDMA=y; Debian's 6.1 and 6.12 amd64 kernels are not."
    if facts.host.kernel_p2pdma is False:
        return Finding("fail", "The kernel was built without CONFIG_PCI_P2PDMA.", fix)
    if facts.host.kernel_p2pdma is None or not facts.host.kernel:
        return Finding("unknown", "The kernel's symbols and configuration are unreadable.")
    if version_numbers(facts.host.kernel) < _FIRST_KERNEL:
        return Finding("warn", f"Linux {facts.host.kernel} gives programs P2PDMA only with a vendor's backport.", fix)
    return Finding("pass", f"Linux {facts.host.kernel} has CONFIG_PCI_P2PDMA.")


def driver(facts: Facts) -> Finding:
    version, cuda = facts.driver.version, facts.driver.cuda_version
    if not version:
        return NO_DRIVER
    if version_numbers(version) < _FIRST_DRIVER or (cuda or _FIRST_CUDA) < _FIRST_CUDA:
        return Finding("fail", f"Driver {version} predates P2PDMA in CUDA 12.8.", "Upgrade, best to 595 or newer.")
    if cuda is None:
        return Finding("unknown", "The driver's CUDA version is unreadable; P2PDMA needs 12.8.")
    return Finding("pass", f"Driver {version} has P2PDMA.")


def refcount(facts: Facts) -> Finding:
    version, linux = version_numbers(facts.driver.version), version_numbers(facts.host.kernel)
    source = facts.driver.refcount_source
    if not version:
        return NO_DRIVER
    if version < _FIRST_DRIVER:
        return Finding("skip", "The driver has no P2PDMA code.")
    if not linux:
        return Finding("unknown", "The kernel's version is unreadable.")
    if version >= _REFCOUNT_FIXED or linux < _REFCOUNT_KERNEL:
        return Finding("pass", "The UVM refcount bug needs both a driver before 595 and Linux 6.15 or newer.")
    if source == "fixed":
        return Finding("pass", "The driver's DKMS source has the fix for the UVM refcount bug.")
    if source == "patched":
        return Finding("warn", "uvm-p2pdma-refcount is applied.", "`ntx-gds patch status` says whether it is loaded.")
    evidence = "confirmed in its DKMS source" if source == "affected" else "judged by the versions alone"
    detail = f"Driver {facts.driver.version} has the UVM page refcount bug on Linux {facts.host.kernel} ({evidence})."
    return Finding("fail", detail, "Upgrade to driver 595 or newer, or run `ntx-gds patch apply uvm-p2pdma-refcount`.")


def multipath(facts: Facts) -> Finding:
    if facts.host.nvme_multipath is None:
        if not any(drive.name.startswith("nvme") for drive in facts.storage.drives):
            return Finding("skip", "No NVMe drive is involved.")
        return Finding("unknown", "nvme_core's parameters are unreadable.")
    if facts.host.nvme_multipath:
        return Finding("fail", "NVMe multipath is on; P2PDMA needs nvme_core multipath=N.", config_fix(facts))
    return Finding("pass", "NVMe multipath is off.")


def switches(facts: Facts) -> Finding:
    if facts.cufile.config not in ("ok", "missing"):
        return Finding("unknown", "cufile.json could not be read.")
    values = dict(facts.cufile.switches)
    if "CUFILE_USE_PCIP2PDMA" in facts.host.environment:
        if not is_set(facts, "CUFILE_USE_PCIP2PDMA"):
            return Finding("fail", "CUFILE_USE_PCIP2PDMA turns P2PDMA off.", "Unset it.")
        values["properties.use_pci_p2pdma"] = True
    if off := [name for name in ("properties.use_pci_p2pdma", "block.nvme.use_pci_p2pdma") if not values.get(name)]:
        return Finding("fail", f"Not true in cufile.json: {', '.join(off)}.", config_fix(facts))
    return Finding("pass", "Both use_pci_p2pdma switches are on.")


def published(facts: Facts) -> Finding:
    if not facts.probe or facts.probe.error:
        return NO_CUDA
    if facts.probe.p2pmem_bytes:
        return Finding("pass", f"The GPU publishes {format_size(facts.probe.p2pmem_bytes)} of p2pmem.")
    if not facts.gpu or not facts.gpu.route:
        return Finding("unknown", "sysfs does not show the GPU.")
    fix = "It appears once p2pdma-bar1, p2pdma-kernel, p2pdma-driver and p2pdma-keys pass."
    return Finding("fail", "The driver has not published BAR1 as p2pmem.", fix)


def kaslr(facts: Facts) -> Finding:
    if facts.host.nokaslr is None:
        return Finding("unknown", "The kernel's command line is unreadable.")
    if facts.host.nokaslr or facts.io_path == "gds":
        return Finding("pass", "KASLR is off." if facts.host.nokaslr else "KASLR does no harm here.")
    fix = "Only if all else passes and DMA still fails, boot with nokaslr. That weakens the kernel's defences."
    return Finding("warn", "KASLR is not turned off, and on some machines it breaks P2PDMA.", fix)

"""Checks of the GPU and its driver that hold for both routes."""

import re

from ntx_gds.sizes import GIB, format_size
from ntx_gds.system.doctor.facts import Facts, Gpu
from ntx_gds.system.doctor.finding import NO_CUDA, NO_DRIVER, NO_GPU, Finding

_CONSUMER_BRANDS = {5, 6, 15, 16}  # NVML's GeForce and Titan
_VIRTUAL_BRANDS = {4, 7, 8, 9, 10, 11, 18}
_NO_CURE = (
    "None: no known driver patch is shown to give cuFile DMA on GeForce, and GPU-to-GPU P2P mods are not GDS."
    " Use the direct path, or a data-centre or Quadro-class GPU."
)
RESIZE_BAR1 = "Turn on Above 4G Decoding and Resizable BAR in the firmware."


def is_consumer(gpu: Gpu) -> bool:
    return gpu.brand in _CONSUMER_BRANDS or bool(re.search("geforce|titan", gpu.name or "", re.IGNORECASE))


def bar1_too_small(gpu: Gpu) -> bool:
    return gpu.bar1_bytes is not None and gpu.vram_bytes is not None and gpu.bar1_bytes < gpu.vram_bytes


def cuda_ran(facts: Facts) -> bool:
    return facts.probe is not None and facts.probe.error is None


def present(facts: Facts) -> Finding:
    gpu = facts.gpu
    if gpu:
        vram = f", {format_size(gpu.vram_bytes)} of VRAM" if gpu.vram_bytes else ""
        return Finding("pass", f"{gpu.name or 'An NVIDIA GPU'} at {gpu.address or 'an unknown address'}{vram}.")
    if facts.gpus:
        return Finding("fail", f"There is no GPU number {facts.device}.", "Choose a lower --device; the first is 0.")
    if cuda_ran(facts):
        return Finding("unknown", "CUDA runs, but neither NVML nor sysfs describes the GPU.")
    return Finding("fail", "No NVIDIA GPU was found.", "Fit one, or pass one through to this container or VM.")


def driver(facts: Facts) -> Finding:
    version, cuda = facts.driver.version, facts.driver.cuda_version
    if not version and cuda_ran(facts):
        return Finding("unknown", "CUDA runs, but the driver's version is unreadable.")
    if not version:
        return Finding("fail", "No NVIDIA driver is loaded.", "Install NVIDIA's driver with its open kernel modules.")
    if facts.driver.nvml == "failed":
        detail = f"Driver {version} is loaded, but NVML fails: {facts.driver.nvml_error}."
        return Finding("warn" if cuda_ran(facts) else "fail", detail, "See `dmesg`; after a driver upgrade, reboot.")
    return Finding("pass", f"Driver {version}" + (f", CUDA {cuda // 1000}.{cuda % 1000 // 10}." if cuda else "."))


def product_class(facts: Facts) -> Finding:
    gpu = facts.gpu
    if not gpu:
        return NO_GPU
    if is_consumer(gpu):
        return Finding(
            "fail", "NVIDIA withholds GPUDirect from GeForce and Titan; cuFile falls back silently.", _NO_CURE
        )
    if gpu.brand in _VIRTUAL_BRANDS:
        return Finding("warn", "A virtual GPU: GDS depends on its profile and on the host.")
    if not gpu.brand and not gpu.name:
        return Finding("unknown", "The GPU's product name is unreadable.")
    return Finding("pass", "A data-centre or workstation GPU.")


def cuda_attributes(facts: Facts) -> Finding:
    if not facts.probe or facts.probe.error:
        return NO_CUDA
    rdma, dma_buf = (facts.probe.attributes.get(name) for name in ("gpu_direct_rdma", "dma_buf"))
    words = {None: "unknown", 0: "no"}
    detail = f"CUDA offers GPUDirect RDMA: {words.get(rdma, 'yes')}; dma-buf: {words.get(dma_buf, 'yes')}."
    if rdma is None:
        return Finding("unknown", detail)
    if rdma:
        return Finding("pass", detail)
    return Finding("fail", detail, "The closed CUDA library decides this. Use a GPU for which it offers RDMA.")


def open_modules(facts: Facts) -> Finding:
    if facts.driver.is_open is None:
        return Finding("unknown", "The driver's flavour is unreadable.") if facts.driver.version else NO_DRIVER
    if facts.driver.is_open:
        return Finding("pass", "The open kernel modules.")
    detail = (
        "The proprietary kernel modules: nvidia_fs cannot link to their nvidia_p2p_* symbols, and they lack P2PDMA."
    )
    return Finding("fail", detail, "Install the open kernel modules (Turing or newer), then reboot.")


def bar1(facts: Facts) -> Finding:
    gpu = facts.gpu
    if not gpu:
        return NO_GPU
    if gpu.bar1_bytes is None:
        return Finding("unknown", "BAR1's size is unreadable.")
    size = format_size(gpu.bar1_bytes)
    if gpu.bar1_bytes >= GIB:
        return Finding("pass", f"BAR1 is {size}.")
    detail = f"BAR1 is {size}; all buffers registered with cuFile must fit in it."
    return Finding("warn", detail, f"Register smaller buffers, or enlarge BAR1. {RESIZE_BAR1}")

"""The GPUs and their driver. NVML and sysfs fill each other's gaps: either can be absent."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from ntx_gds.sizes import MIB
from ntx_gds.system.doctor.facts import Driver, Gpu, pci_address
from ntx_gds.system.doctor.machine import Machine, find
from ntx_gds.system.doctor.read_pci import read_route

_PCI = "/sys/bus/pci/devices"
_NVIDIA_VENDOR = 0x10DE
_DISPLAY_CLASS = 0x03
_NVML_TIMEOUT_S = 12
_MODULES = ("nvidia", "nvidia-current-open", "nvidia-current")
_MODPROBE_FOLDERS = ("/lib", "/usr/lib", "/usr/local/lib", "/run", "/etc")  # a later one hides an earlier one's file
_KEYS = r"""NVreg_RegistryDwords=(?:"([^"]*)"|([^\s"]*))"""
_P2P_SOURCE = "nvidia-uvm/uvm_va_range_device_p2p.c"


def read_nvml(machine: Machine) -> dict[str, Any]:
    script = Path(__file__).with_name("nvml_query.py")
    output = machine.output([sys.executable, "-P", script], _NVML_TIMEOUT_S, cwd=".")
    answer = find(r'^(\{"state".*\})$', output)  # the library prints its own warnings on stdout
    return json.loads(answer) if answer else {"state": "failed", "error": "it hung or crashed"}


def read_gpus(machine: Machine, nvml: dict[str, Any]) -> list[Gpu]:
    known = {pci_address(gpu["address"]) if gpu["address"] else "": gpu for gpu in nvml.get("gpus", [])}
    addresses = {name for name in machine.names(_PCI) if _is_gpu(machine, name)} | set(known)
    return [_gpu(machine, address, known.get(address, {})) for address in sorted(addresses)]


def _is_gpu(machine: Machine, address: str) -> bool:
    if machine.number(f"{_PCI}/{address}/vendor", 16) != _NVIDIA_VENDOR:
        return False
    return (machine.number(f"{_PCI}/{address}/class", 16) or 0) >> 16 == _DISPLAY_CLASS


def _gpu(machine: Machine, address: str, nvml: dict[str, Any]) -> Gpu:
    information = machine.text(f"/proc/driver/nvidia/gpus/{address}/information")
    sizes = machine.number(f"{_PCI}/{address}/resource1_resize", 16)  # bit n: 2^n MiB is on offer
    return Gpu(
        address=address,
        name=nvml.get("name") or find(r"^Model:[ \t]*(?!Unknown)(\S.*)", information),
        brand=nvml.get("brand"),
        compute_major=nvml.get("compute_major"),
        vram_bytes=nvml.get("vram_bytes"),
        bar1_bytes=nvml.get("bar1_bytes") or _bar1_bytes(machine.text(f"{_PCI}/{address}/resource")),
        bar1_max_bytes=MIB << (sizes.bit_length() - 1) if sizes else None,
        route=read_route(machine, f"{_PCI}/{address}"),
    )


def _bar1_bytes(resource: str | None) -> int | None:
    spans = re.findall(r"^0x([0-9a-f]+) 0x([0-9a-f]+)", resource or "", re.MULTILINE)
    # BAR1 is on line 2, or on line 3 where a 64-bit BAR0 takes two slots, as on Hopper.
    sizes = (int(end, 16) - int(start, 16) + 1 for start, end in spans[1:3])
    return next((size for size in sizes if size > 1), None)


def read_driver(machine: Machine, nvml: dict[str, Any]) -> Driver:
    banner = find(r"^(NVRM version:.*)", machine.text("/proc/driver/nvidia/version"))
    version = find(r"\s(\d{3,}\.\d+(?:\.\d+)?)\s", banner) or nvml.get("version")
    return Driver(
        version=version,
        cuda_version=nvml.get("cuda_version"),
        is_open="Open Kernel Module" in banner if banner else _installed_is_open(machine),
        nvml=nvml.get("state", "failed"),
        nvml_error=nvml.get("error"),
        live_keys=find(r'^RegistryDwords: "(.*)"', machine.text("/proc/driver/nvidia/params")),
        configured_keys=_configured_keys(machine),
        refcount_source=_refcount_source(machine, version) if version else None,
    )


def _installed_is_open(machine: Machine) -> bool | None:
    licence = machine.module_field("license", *_MODULES)
    return "MIT/GPL" in licence if licence else None


def _configured_keys(machine: Machine) -> list[str] | None:
    folders = [f"{prefix}/modprobe.d" for prefix in _MODPROBE_FOLDERS]
    files = {name: f"{folder}/{name}" for folder in folders for name in machine.names(folder) if name.endswith(".conf")}
    paths = [files[name] for name in sorted(files) if machine.path(files[name]).resolve() != Path("/dev/null")]
    texts = [machine.text(path) for path in paths]
    if None in texts:
        return None
    joined = "\n".join(filter(None, texts)).replace("\\\n", "")
    lines = re.findall(r"^[ \t]*options\s+nvidia(?:[-_]current)?(?:[-_]open)?[ \t].*", joined, re.MULTILINE)
    found = re.findall(_KEYS, "\n".join(lines)) + re.findall(rf"nvidia\.{_KEYS}", machine.text("/proc/cmdline") or "")
    return [quoted or bare for quoted, bare in found]


def _refcount_source(machine: Machine, version: str) -> str | None:
    for tree in machine.names("/usr/src"):
        if not (tree.startswith("nvidia") and tree.endswith(f"-{version}")):
            continue
        if "uvm-p2pdma-refcount" in (machine.text(f"/etc/dkms/{tree}.conf") or ""):
            return "patched"
        for folder in (tree, f"{tree}/kernel-open"):
            if source := machine.text(f"/usr/src/{folder}/{_P2P_SOURCE}"):
                return "fixed" if re.search(r"\b(set|init)_page_count\(", source) else "affected"
    return None

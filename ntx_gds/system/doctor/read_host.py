"""Reads the kernel, the CPU, and the environment that this process runs in."""

import gzip
import re
import zlib
from contextlib import suppress
from importlib import metadata

from ntx_gds.sizes import MIB
from ntx_gds.system.doctor.facts import Host
from ntx_gds.system.doctor.machine import Machine, find
from ntx_gds.system.doctor.privacy import anonymise_setting

_MAX_CPUINFO_BYTES = 16384  # Only the first CPU's entry is needed.
_MAX_KALLSYMS_BYTES = 128 * MIB
_SECURE_BOOT_VARIABLE = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
_ATTRIBUTE_BYTES = 4  # An EFI variable's attributes come before its value.
_NVME_PARAMETERS = "/sys/module/nvme_core/parameters"
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv", "/run/systemd/container")
_CONTAINER_VARIABLES = (
    "container",
    "KUBERNETES_SERVICE_HOST",
    "APPTAINER_CONTAINER",
    "SINGULARITY_CONTAINER",
)
_PACKAGES = (
    "ntx-gds",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "kvikio",
    "kvikio-cu12",
    "kvikio-cu13",
    "cuda-python",
    "cuda-bindings",
    "nvidia-cufile",
    "nvidia-cufile-cu12",
    "nvidia-ml-py",
)


def read_host(machine: Machine) -> Host:
    """Reads the facts that concern neither the GPU nor the storage."""
    release = machine.text("/proc/sys/kernel/osrelease") or ""
    cpuinfo = machine.text("/proc/cpuinfo", _MAX_CPUINFO_BYTES)
    cpu_family = find(r"^cpu family\s*: (\d+)", cpuinfo)
    symbols = machine.data("/proc/kallsyms", _MAX_KALLSYMS_BYTES)
    return Host(
        kernel=find(r"^(\d+(?:\.\d+)+)", release),
        cpu_vendor=find(r"^vendor_id\s*: (.+)", cpuinfo),
        cpu_family=int(cpu_family) if cpu_family else None,
        cpu_model=find(r"^model name\s*: (.+)", cpuinfo),
        wsl="microsoft" in release.lower(),
        container=_in_container(machine),
        virtual_machine=bool(find(r"^flags.*\b(hypervisor)\b", cpuinfo)),
        secure_boot=_secure_boot(machine),
        nokaslr=_nokaslr(machine),
        has_proc_modules=machine.exists("/proc/modules"),
        kernel_p2pdma=_kernel_p2pdma(machine, release, symbols),
        nvme_nvfs_hooks=_nvme_nvfs_hooks(symbols),
        nvme_multipath=_nvme_multipath(machine),
        environment=_gds_environment(machine),
        packages=_installed_packages(),
    )


def _in_container(machine: Machine) -> bool:
    if any(machine.exists(path) for path in _CONTAINER_FILES):
        return True
    return any(name in machine.environ for name in _CONTAINER_VARIABLES)


def _secure_boot(machine: Machine) -> bool | None:
    variable = machine.data(_SECURE_BOOT_VARIABLE)
    if variable:
        return variable[_ATTRIBUTE_BYTES:] == b"\x01"
    firmware = machine.names("/sys/firmware")  # Containers mask this folder.
    if firmware and "efi" not in firmware:
        return False
    return None


def _nokaslr(machine: Machine) -> bool | None:
    command_line = machine.text("/proc/cmdline")
    if command_line is None:
        return None
    return "nokaslr" in command_line.split()


def _kernel_p2pdma(machine: Machine, release: str, symbols: bytes | None) -> bool | None:
    """Returns whether the kernel has P2PDMA, going by its symbols or else by its configuration."""
    if symbols:
        return b" pci_p2pdma_add_resource" in symbols or b" p2pdma_pgmap_ops" in symbols
    config = machine.data(f"/boot/config-{release}")
    if not config:
        with suppress(OSError, EOFError, zlib.error):
            config = gzip.decompress(machine.data("/proc/config.gz") or b"")
    if not config:
        return None
    return b"CONFIG_PCI_P2PDMA=y" in config


def _nvme_nvfs_hooks(symbols: bytes | None) -> bool | None:
    if not symbols:
        return None
    return bool(re.search(rb"nvme_v[12]_register_nvfs_dma_ops", symbols))


def _nvme_multipath(machine: Machine) -> bool | None:
    value = machine.text(f"{_NVME_PARAMETERS}/multipath")
    if value:
        return value == "Y"
    parameters = machine.names(_NVME_PARAMETERS)
    if parameters and "multipath" not in parameters:
        return False  # A kernel built without multipath has no such parameter.
    return None


def _gds_environment(machine: Machine) -> dict[str, str]:
    variables = {}
    for name, value in machine.environ.items():
        if name.startswith(("CUFILE_", "KVIKIO_")):
            variables[name] = anonymise_setting(value)
    return variables


def _installed_packages() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            version = metadata.version(name)
            if version:
                versions[name] = version
    return versions

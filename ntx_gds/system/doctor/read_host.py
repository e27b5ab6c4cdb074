"""The kernel, the CPU and what this process runs inside."""

import gzip
import re
import zlib
from importlib import metadata

from ntx_gds.sizes import MIB
from ntx_gds.system.doctor.facts import Host
from ntx_gds.system.doctor.machine import Machine, find
from ntx_gds.system.doctor.privacy import setting

_SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv", "/run/systemd/container")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST", "APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")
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
    release = machine.text("/proc/sys/kernel/osrelease") or ""
    cpu = machine.text("/proc/cpuinfo", 16384)
    family = find(r"^cpu family\s*: (\d+)", cpu)
    command_line = machine.text("/proc/cmdline")
    symbols = machine.data("/proc/kallsyms", 128 * MIB)
    multipath = machine.text("/sys/module/nvme_core/parameters/multipath")
    return Host(
        kernel=find(r"^(\d+(?:\.\d+)+)", release),
        cpu_vendor=find(r"^vendor_id\s*: (.+)", cpu),
        cpu_family=int(family) if family else None,
        cpu_model=find(r"^model name\s*: (.+)", cpu),
        wsl="microsoft" in release.lower(),
        container=_in_container(machine),
        virtual_machine=bool(find(r"^flags.*\b(hypervisor)\b", cpu)),
        secure_boot=_secure_boot(machine),
        nokaslr=None if command_line is None else "nokaslr" in command_line.split(),
        has_proc_modules=machine.exists("/proc/modules"),
        kernel_p2pdma=_kernel_p2pdma(machine, release, symbols),
        nvme_nvfs_hooks=bool(re.search(rb"nvme_v[12]_register_nvfs_dma_ops", symbols)) if symbols else None,
        nvme_multipath=multipath == "Y" if multipath else _multipath_without_parameter(machine),
        environment={
            name: setting(value) for name, value in machine.environ.items() if name.startswith(("CUFILE_", "KVIKIO_"))
        },
        packages={name: version for name in _PACKAGES if (version := _installed(name))},
    )


def _in_container(machine: Machine) -> bool:
    return any(map(machine.exists, _CONTAINER_FILES)) or any(name in machine.environ for name in _CONTAINER_VARIABLES)


def _secure_boot(machine: Machine) -> bool | None:
    if variable := machine.data(_SECURE_BOOT):
        return variable[4:] == b"\x01"  # after four bytes of attributes
    firmware = machine.names("/sys/firmware")  # containers mask it
    return False if firmware and "efi" not in firmware else None


def _multipath_without_parameter(machine: Machine) -> bool | None:
    """A kernel built without multipath has no such parameter."""
    parameters = machine.names("/sys/module/nvme_core/parameters")
    return False if parameters and "multipath" not in parameters else None


def _kernel_p2pdma(machine: Machine, release: str, symbols: bytes | None) -> bool | None:
    if symbols:
        return b" pci_p2pdma_add_resource" in symbols or b" p2pdma_pgmap_ops" in symbols
    try:
        config = machine.data(f"/boot/config-{release}") or gzip.decompress(machine.data("/proc/config.gz") or b"")
    except (OSError, EOFError, zlib.error):
        return None
    return b"CONFIG_PCI_P2PDMA=y" in config if config else None


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None

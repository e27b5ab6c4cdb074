"""What doctor knows about a machine. These fields are the record format: add to them, but never rename one.

None means that the value could not be read. Nothing here may identify a machine or a person.
"""

import re
from dataclasses import dataclass, field

from ntx_gds.system.probe_result import ProbeResult


@dataclass(frozen=True)
class PciDevice:
    address: str = ""
    link_gt_s: float | None = None
    max_link_gt_s: float | None = None
    link_width: int | None = None
    max_link_width: int | None = None
    numa_node: int | None = None
    iommu: str | None = None  # the group's type, or "off"
    acs_control: int | None = None  # bridges only; 0 without the capability


@dataclass(frozen=True)
class PciRoute:
    root: str = ""  # pci0000:00
    host_bridge: str | None = None  # vendor:device
    bridges: list[PciDevice] = field(default_factory=list)  # the root port comes first
    endpoint: PciDevice = field(default_factory=PciDevice)


@dataclass(frozen=True)
class Gpu:
    address: str = ""
    name: str | None = None
    brand: int | None = None  # nvmlBrandType_t
    compute_major: int | None = None
    vram_bytes: int | None = None
    bar1_bytes: int | None = None
    bar1_max_bytes: int | None = None  # the largest size that Resizable BAR offers
    route: PciRoute | None = None


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    cuda_version: int | None = None  # 12080 is 12.8
    is_open: bool | None = None
    nvml: str = "missing"  # ok, failed, or missing: nvidia-ml-py is not installed
    nvml_error: str | None = None
    live_keys: str | None = None  # RegistryDwords of the loaded module
    configured_keys: list[str] | None = None  # each NVreg_RegistryDwords setting, in the order modprobe passes them
    refcount_source: str | None = None  # the DKMS source: fixed, patched (by an override) or affected


@dataclass(frozen=True)
class Drive:
    name: str = ""
    transport: str | None = None  # NVMe only: pcie, rdma, tcp...
    route: PciRoute | None = None


@dataclass(frozen=True)
class Storage:
    fs_type: str | None = None
    journal_mode: str | None = None  # the data= mount option, if the mount table shows one
    block_device: str | None = None
    layers: list[str] = field(default_factory=list)  # from the top: lvm, luks, device-mapper, loop, raid0...
    drives: list[Drive] = field(default_factory=list)
    udev: str | None = None  # ok, absent (no /run/udev) or no-entry
    o_direct: bool | None = None


@dataclass(frozen=True)
class Host:
    kernel: str | None = None  # the numbers only
    cpu_vendor: str | None = None
    cpu_family: int | None = None
    cpu_model: str | None = None
    wsl: bool = False
    container: bool = False
    virtual_machine: bool = False
    secure_boot: bool | None = None
    nokaslr: bool | None = None
    has_proc_modules: bool | None = None
    kernel_p2pdma: bool | None = None
    nvme_nvfs_hooks: bool | None = None
    nvme_multipath: bool | None = None
    environment: dict[str, str] = field(default_factory=dict)  # CUFILE_* and KVIKIO_*
    packages: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class NvidiaFs:
    loaded: bool | None = None
    version: str | None = None  # of the loaded module, else of the installed one
    nvme_registered: bool | None = None
    counts_reads: bool | None = None
    bar1_map_errors: int | None = None


@dataclass(frozen=True)
class CuFile:
    config: str = "missing"  # cufile.json: ok, missing, unreadable or invalid
    switches: dict[str, bool] = field(default_factory=dict)  # by dotted name
    gdscheck: str = "missing"  # ok, failed or missing
    gdscheck_routes: list[str] = field(default_factory=list)  # nvfs, p2pdma
    log_signs: list[str] | None = None  # known messages in a cufile.log that another program left


@dataclass(frozen=True)
class Facts:
    device: int = 0
    gpus: list[Gpu] = field(default_factory=list)
    driver: Driver = field(default_factory=Driver)
    storage: Storage = field(default_factory=Storage)
    host: Host = field(default_factory=Host)
    nvidia_fs: NvidiaFs = field(default_factory=NvidiaFs)
    cufile: CuFile = field(default_factory=CuFile)
    probe: ProbeResult | None = None  # None: there was no file to read

    @property
    def gpu(self) -> Gpu | None:
        """The GPU under examination. CUDA's numbering can differ from the bus order, so its word comes first."""
        if self.probe and self.probe.pci_bus_id:
            address = pci_address(self.probe.pci_bus_id)
            return next((gpu for gpu in self.gpus if gpu.address == address), Gpu(address))
        usable = [gpu for gpu in self.gpus if gpu.vram_bytes] or self.gpus
        return usable[self.device] if 0 <= self.device < len(usable) else None

    @property
    def io_path(self) -> str:
        return self.probe.io_path if self.probe else "none"


def pci_address(text: str) -> str:
    """In sysfs's spelling. NVML writes capitals and a domain of eight digits."""
    domain, _, rest = text.lower().partition(":")
    return f"{domain.lstrip('0').zfill(4)}:{rest}"


def version_numbers(version: str | None) -> tuple[int, ...]:
    """(580, 95, 5) for 580.95.05; empty if it is unknown."""
    return tuple(int(part) for part in re.findall(r"[0-9]{1,6}", version or ""))

"""A device's place in the PCIe tree, from sysfs."""

import re
from pathlib import Path

from ntx_gds.system.doctor.facts import PciDevice, PciRoute
from ntx_gds.system.doctor.machine import Machine, find

_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_ROOT = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")
_EXTENDED_CONFIG = 0x100
_ACS_CAPABILITY = 0x0D


def read_route(machine: Machine, node: str | Path) -> PciRoute | None:
    """The route to the PCI function that a sysfs node is, or belongs to."""
    real = machine.resolve(node)
    ancestors = [*reversed(real.parents), real] if real else []
    root = next((path for path in ancestors if _ROOT.fullmatch(path.name)), None)
    hops = [path for path in ancestors if _ADDRESS.fullmatch(path.name)]
    if not root or not hops:
        return None
    bridges = [_device(machine, path, is_bridge=True) for path in hops[:-1]]
    return PciRoute(root.name, _host_bridge(machine, root), bridges, _device(machine, hops[-1], is_bridge=False))


def _host_bridge(machine: Machine, root: Path) -> str | None:
    # Linux identifies a host bridge by the first device on its bus.
    first = next((name for name in machine.names(root) if _ADDRESS.fullmatch(name)), "")
    vendor, device = (machine.number(root / first / name, 16) for name in ("vendor", "device"))
    return None if vendor is None or device is None else f"{vendor:04x}:{device:04x}"


def _device(machine: Machine, path: Path, *, is_bridge: bool) -> PciDevice:
    node = machine.number(path / "numa_node")
    return PciDevice(
        address=path.name,
        link_gt_s=_speed(machine.text(path / "current_link_speed")),
        max_link_gt_s=_speed(machine.text(path / "max_link_speed")),
        link_width=_width(machine.number(path / "current_link_width")),
        max_link_width=_width(machine.number(path / "max_link_width")),
        numa_node=None if node == -1 else node,
        iommu=machine.text(path / "iommu_group/type") if machine.exists(path / "iommu_group") else "off",
        acs_control=acs_control(machine.data(path / "config", 4096)) if is_bridge else None,
    )


def _speed(text: str | None) -> float | None:
    number = find(r"^(\d+(?:\.\d+)?) GT/s", text)
    return float(number) if number else None


def _width(lanes: int | None) -> int | None:
    return lanes if lanes and lanes <= 32 else None  # emulated and sleeping devices report 0, 63 or 255


def acs_control(config: bytes | None) -> int | None:
    """The ACS control word in a configuration space. Only root may read past its first 64 bytes."""
    if config is None or len(config) < _EXTENDED_CONFIG:
        return None
    offset, seen = _EXTENDED_CONFIG, set()
    while _EXTENDED_CONFIG <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header & 0xFFFF == _ACS_CAPABILITY:
            return int.from_bytes(config[offset + 6 : offset + 8], "little")
        offset = (header >> 20) & 0xFFC
    return 0

"""The file system that holds a path, and the block devices under it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ntx_gds.system.doctor.facts import Drive, Storage
from ntx_gds.system.doctor.machine import Machine, find
from ntx_gds.system.doctor.read_pci import read_route

_MOUNT = re.compile(r"^\d+ \d+ (\d+:\d+) \S+ (\S+) .*? - (\S+) (\S*) (\S*)", re.MULTILINE)
_MAPPERS = {"LVM": "lvm", "CRYPT": "luks"}
_MAX_LAYERS = 8


@dataclass(frozen=True)
class _Mount:
    number: str  # major:minor
    point: Path
    fs_type: str
    source: str
    options: str


def read_storage(machine: Machine, path: Path) -> Storage:
    """`path` is absolute and free of links."""
    mount = _mount_of(machine, path)
    if not mount:
        return Storage()
    node = machine.resolve(f"/sys/dev/block/{mount.number}") or _source_node(machine, mount.source)
    layers, drives = _descend(machine, node, _MAX_LAYERS) if node else ([], [])
    return Storage(
        fs_type=mount.fs_type,
        journal_mode=find(r"(?:^|,)data=(ordered|writeback|journal)\b", mount.options),
        block_device=re.sub(r"^md_.*", "md", node.name) if node else None,  # a named array can carry a host name
        layers=list(dict.fromkeys(layers)),
        drives=list({drive.name: drive for drive in drives}.values()),
        udev=_udev(machine, (node and machine.text(node / "dev")) or mount.number),
    )


def _mount_of(machine: Machine, path: Path) -> _Mount | None:
    mounts = [
        _Mount(number, Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point)), *rest)
        for number, point, *rest in _MOUNT.findall(os.fsdecode(machine.data("/proc/self/mountinfo", 1 << 24) or b""))
    ]
    try:
        device = machine.path(path).stat().st_dev
    except OSError:
        return None
    number = f"{os.major(device)}:{os.minor(device)}"
    # Btrfs and overlayfs give files other numbers than their mounts. Of equals, the last one mounted is on top.
    above = [mount for mount in reversed(mounts) if path.is_relative_to(mount.point)]
    return max(above, key=lambda mount: (mount.number == number, len(mount.point.parts)), default=None)


def _source_node(machine: Machine, source: str) -> Path | None:
    if not source.startswith("/dev/"):
        return None
    return machine.resolve(f"/sys/class/block/{(machine.resolve(source) or Path(source)).name}")


def _descend(machine: Machine, node: Path, depth: int) -> tuple[list[str], list[Drive]]:
    disk = node.parent if machine.exists(node / "partition") else node
    layer = _layer(machine, disk)
    if not layer:
        return [], [_drive(machine, disk)]
    layers, drives = [layer], []
    for name in machine.names(disk / "slaves") if depth else []:
        if below := machine.resolve(disk / "slaves" / name):
            more_layers, more_drives = _descend(machine, below, depth - 1)
            layers += more_layers
            drives += more_drives
    return layers, drives


def _layer(machine: Machine, disk: Path) -> str | None:
    if machine.exists(disk / "dm"):
        return _MAPPERS.get((machine.text(disk / "dm/uuid") or "").partition("-")[0], "device-mapper")
    if machine.exists(disk / "md"):
        return machine.text(disk / "md/level") or "md"
    return find(r"^(loop|bcache)\d", disk.name)


def _drive(machine: Machine, disk: Path) -> Drive:
    if not disk.name.startswith("nvme"):
        return Drive(disk.name, None, read_route(machine, disk))
    # With multipath a namespace belongs to a virtual subsystem, which links to its controllers.
    links = [name for name in machine.names(disk.parent) if re.fullmatch(r"nvme\d+", name)]
    controller = disk.parent / links[0] if links else disk.parent
    return Drive(disk.name, machine.text(controller / "transport"), read_route(machine, controller))


def _udev(machine: Machine, number: str) -> str | None:
    if not machine.exists("/run/udev"):
        return "absent"
    name = f"/run/udev/data/b{number}"
    entry = machine.text(name)
    if entry is None:
        hidden = machine.exists(name) or not os.access(machine.path("/run/udev"), os.X_OK)
        return None if hidden else "no-entry"
    return "ok" if "E:ID_FS_USAGE=" in entry else "no-entry"

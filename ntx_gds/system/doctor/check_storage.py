"""Checks of the file system and the block devices under it."""

from ntx_gds.system.doctor.facts import Facts
from ntx_gds.system.doctor.finding import Finding

NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "beegfs", "gpfs", "wekafs")
_MOVE = "Move the model to XFS or ext4 on a plain NVMe partition."
_REFUSED_LAYERS = ("lvm", "luks", "device-mapper", "loop", "bcache")
_NO_MOUNT = Finding("unknown", "The mount table is unreadable, or does not list this path.")
_NO_DEVICE = Finding("skip", "The file system has no block device of its own.")


def without_block_device(facts: Facts) -> Finding | None:
    """The answer of any check that needs a block device, when there is none."""
    storage = facts.storage
    if storage.fs_type is None:
        return _NO_MOUNT
    if storage.block_device:
        return None
    return Finding("unknown", "sysfs does not show the drive.") if storage.fs_type in ("ext4", "xfs") else _NO_DEVICE


def file_system(facts: Facts) -> Finding:
    name = facts.storage.fs_type
    if name is None:
        return _NO_MOUNT
    if name in ("ext4", "xfs"):
        return Finding("pass", f"The file system is {name}.")
    if name in NETWORK_FILE_SYSTEMS:
        return Finding("warn", f"{name} gets DMA only through its vendor's RDMA client, which doctor does not examine.")
    return Finding("fail", f"On {name}, cuFile gets its fallback at best.", _MOVE)


def mount_options(facts: Facts) -> Finding:
    storage = facts.storage
    if storage.fs_type is None:
        return _NO_MOUNT
    if storage.fs_type != "ext4":
        return Finding("skip", "Only ext4 needs a mount option.")
    if storage.journal_mode == "ordered":
        return Finding("pass", "Mounted with data=ordered.")
    shown = f"data={storage.journal_mode}" if storage.journal_mode else "no data= option"
    detail = f"The mount shows {shown}; cuFile wants data=ordered spelled out."
    return Finding(
        "fail", detail, "Add data=ordered in /etc/fstab (for /, boot with rootflags=data=ordered) and mount anew."
    )


def o_direct(facts: Facts) -> Finding:
    if facts.storage.o_direct is None:
        return Finding("unknown", "No file could be read with O_DIRECT.", "Name a readable file of 1 MiB or more.")
    if facts.storage.o_direct:
        return Finding("pass", "An O_DIRECT read works.")
    return Finding("fail", "The file system refuses O_DIRECT, so reads go through the page cache.", _MOVE)


def block_stack(facts: Facts) -> Finding:
    storage = facts.storage
    if finding := without_block_device(facts):
        return finding
    if refused := [layer for layer in storage.layers if layer != "raid0"]:
        detail = f"{storage.block_device} is built on {', '.join(refused)}"
        if any(layer in _REFUSED_LAYERS for layer in refused):
            return Finding("fail", f"{detail}, which cuFile refuses.", _MOVE)
        return Finding("fail", f"{detail}; of md arrays, only RAID0 is known to get DMA.", _MOVE)
    return Finding("pass", f"{storage.block_device} is {'an md RAID0' if storage.layers else 'a plain block device'}.")


def nvme(facts: Facts) -> Finding:
    drives = facts.storage.drives
    if finding := without_block_device(facts):
        return finding
    if others := [drive.name for drive in drives if not drive.name.startswith("nvme")]:
        return Finding("fail", f"Not an NVMe drive: {', '.join(others)}.", _MOVE)
    if not drives or any(drive.transport is None for drive in drives):
        return Finding("unknown", "sysfs does not show how the drive is attached.")
    detail = ", ".join(f"{drive.name} is NVMe over {drive.transport}" for drive in drives) + "."
    transports = {drive.transport for drive in drives}
    if transports == {"pcie"}:
        return Finding("pass", detail)
    if transports <= {"pcie", "rdma"}:
        return Finding("warn", detail, "That needs a patched nvme_rdma, which doctor does not examine.")
    return Finding("fail", detail, _MOVE)


def udev(facts: Facts) -> Finding:
    state = facts.storage.udev
    in_container = "Start the container with `-v /run/udev:/run/udev:ro`." if facts.host.container else None
    if state == "absent":
        detail = "/run/udev is missing, so cuFile cannot register a file."
        return Finding("fail", detail, in_container or "Install udev and start it.")
    if finding := without_block_device(facts):
        return finding
    if state == "no-entry":
        detail = f"udev has no ID_FS_USAGE for {facts.storage.block_device}, so cuFile cannot register a file."
        return Finding("fail", detail, in_container or "Run `udevadm trigger --subsystem-match=block` as root.")
    if state == "ok":
        return Finding("pass", f"udev describes {facts.storage.block_device}.")
    return Finding("unknown", "udev's data is unreadable.")

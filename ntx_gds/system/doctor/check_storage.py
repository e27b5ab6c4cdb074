"""Checks the file system and the block devices under it."""

from ntx_gds.system.doctor.facts import Facts
from ntx_gds.system.doctor.finding import Finding

# cuFile can do DMA from these file systems.
LOCAL_FILE_SYSTEMS = ("ext4", "xfs")
NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "beegfs", "gpfs", "wekafs")

_REFUSED_LAYERS = ("lvm", "luks", "device-mapper", "loop", "bcache")
_MOVE_MODEL = "Move the model to XFS or ext4 on a plain NVMe partition."
_NO_MOUNT = Finding("unknown", "The mount table is unreadable, or does not list this path.")


def without_block_device(facts: Facts) -> Finding | None:
    """Returns the result of any check that needs a block device, or None if there is a device."""
    storage = facts.storage
    if storage.fs_type is None:
        return _NO_MOUNT
    if storage.block_device:
        return None
    if storage.fs_type in LOCAL_FILE_SYSTEMS:
        return Finding("unknown", "sysfs does not show the drive.")
    return Finding("skip", "The file system has no block device of its own.")


def file_system(facts: Facts) -> Finding:
    """Checks that cuFile can do DMA from this type of file system."""
    fs_type = facts.storage.fs_type
    if fs_type is None:
        return _NO_MOUNT
    if fs_type in LOCAL_FILE_SYSTEMS:
        return Finding("pass", f"The file system is {fs_type}.")
    if fs_type in NETWORK_FILE_SYSTEMS:
        detail = (
            f"{fs_type} gets DMA only through its vendor's RDMA client, "
            "which doctor does not examine."
        )
        return Finding("warn", detail)
    return Finding("fail", f"On {fs_type}, cuFile gets its fallback at best.", _MOVE_MODEL)


def mount_options(facts: Facts) -> Finding:
    """Checks that ext4 is mounted with an explicit data=ordered."""
    storage = facts.storage
    if storage.fs_type is None:
        return _NO_MOUNT
    if storage.fs_type != "ext4":
        return Finding("skip", "Only ext4 needs a mount option.")
    if storage.journal_mode == "ordered":
        return Finding("pass", "Mounted with data=ordered.")
    option = f"data={storage.journal_mode}" if storage.journal_mode else "no data= option"
    detail = f"The mount shows {option}; cuFile wants data=ordered spelled out."
    fix = "Add data=ordered in /etc/fstab (for /, boot with rootflags=data=ordered) and mount anew."
    return Finding("fail", detail, fix)


def o_direct(facts: Facts) -> Finding:
    """Checks that a read with O_DIRECT works."""
    if facts.storage.o_direct is None:
        detail = "No file could be read with O_DIRECT."
        return Finding("unknown", detail, "Name a readable file of 1 MiB or more.")
    if facts.storage.o_direct:
        return Finding("pass", "An O_DIRECT read works.")
    detail = "The file system refuses O_DIRECT, so reads go through the page cache."
    return Finding("fail", detail, _MOVE_MODEL)


def block_stack(facts: Facts) -> Finding:
    """Checks that no layer but an md RAID0 lies between the file system and the drives."""
    no_device = without_block_device(facts)
    if no_device:
        return no_device
    device = facts.storage.block_device
    layers = facts.storage.layers
    if not layers:
        return Finding("pass", f"{device} is a plain block device.")
    unsupported = [layer for layer in layers if layer != "raid0"]
    if not unsupported:
        return Finding("pass", f"{device} is an md RAID0.")
    detail = f"{device} is built on {', '.join(unsupported)}"
    if any(layer in _REFUSED_LAYERS for layer in unsupported):
        return Finding("fail", f"{detail}, which cuFile refuses.", _MOVE_MODEL)
    return Finding("fail", f"{detail}; of md arrays, only RAID0 is known to get DMA.", _MOVE_MODEL)


def nvme(facts: Facts) -> Finding:
    """Checks that every drive is NVMe, attached by PCIe."""
    no_device = without_block_device(facts)
    if no_device:
        return no_device
    drives = facts.storage.drives
    not_nvme = [drive.name for drive in drives if not drive.name.startswith("nvme")]
    if not_nvme:
        return Finding("fail", f"Not an NVMe drive: {', '.join(not_nvme)}.", _MOVE_MODEL)
    transports = {drive.transport for drive in drives}
    if not drives or None in transports:
        return Finding("unknown", "sysfs does not show how the drive is attached.")
    detail = ", ".join(f"{drive.name} is NVMe over {drive.transport}" for drive in drives) + "."
    if transports == {"pcie"}:
        return Finding("pass", detail)
    if transports <= {"pcie", "rdma"}:
        fix = "That needs a patched nvme_rdma, which doctor does not examine."
        return Finding("warn", detail, fix)
    return Finding("fail", detail, _MOVE_MODEL)


def udev(facts: Facts) -> Finding:
    """Checks that udev describes the block device, since cuFile looks it up there."""
    state = facts.storage.udev
    device = facts.storage.block_device
    container_fix = None
    if facts.host.container:
        container_fix = "Start the container with `-v /run/udev:/run/udev:ro`."
    if state == "absent":
        detail = "/run/udev is missing, so cuFile cannot register a file."
        return Finding("fail", detail, container_fix or "Install udev and start it.")
    no_device = without_block_device(facts)
    if no_device:
        return no_device
    if state == "no-entry":
        detail = f"udev has no ID_FS_USAGE for {device}, so cuFile cannot register a file."
        fix = container_fix or "Run `udevadm trigger --subsystem-match=block` as root."
        return Finding("fail", detail, fix)
    if state == "ok":
        return Finding("pass", f"udev describes {device}.")
    return Finding("unknown", "udev's data is unreadable.")

"""Packs the arguments with which kernels have experts read from disk."""

from ntx_gds.backend.cuda.source import NestedStruct
from ntx_gds.backend.ops.moe import ExpertDisk, RamSlots
from ntx_gds.backend.tensor import Tensor
from ntx_gds.native.read_queue import ReadQueue

_SLOTS_PER_DUPLICATE = 32  # Each duplicate sends another expert to disk.

_DISK_LINK = NestedStruct("disk/disk_link.cuh", "DiskLink")
_RAM_SLOTS = NestedStruct("disk/ram_cache.cuh", "RamSlots")
_DISK_EXPERTS = NestedStruct("disk/post_reads.cuh", "DiskExperts")


def pack_disk_link(disk: ExpertDisk) -> bytes:
    patience_ns = int(disk.patience_s * 1e9)
    return _DISK_LINK.pack(queue=disk.queue, notes=disk.notes, patience_ns=patience_ns)


def pack_disk_experts(disk: ExpertDisk, num_rows: int, top_k: int) -> bytes:
    def pack_slots(ram: RamSlots) -> bytes:
        num_slots, slot_bytes = ram.host_slots.shape
        # Even if all of a layer's selections miss, each should find a victim with a copy in RAM.
        affordable = max(top_k, num_slots // _SLOTS_PER_DUPLICATE)
        return _RAM_SLOTS.pack(
            slot_to_expert=ram.slot_to_expert,
            host_slots=ram.host_slots,
            slot_bytes=slot_bytes,
            num_slots=num_slots,
            min_duplicates=min(num_rows * top_k, affordable),
        )

    return _DISK_EXPERTS.pack(
        link=pack_disk_link(disk),
        ram=pack_slots(disk.ram),
        next_ram=pack_slots(disk.next_ram) if disk.next_ram else None,
        guessed_ids=disk.guessed_ids,
        guesses_per_row=disk.guessed_ids.shape[1] if disk.guessed_ids else 0,
        max_guesses=disk.max_guesses,
        reads_to_vram=disk.reads_to_vram,
    )


def stalled_flag(disk: ExpertDisk) -> Tensor:
    """Returns the low word of the queue's `stalled`."""
    return disk.queue.view(ReadQueue.stalled.offset, (4,))

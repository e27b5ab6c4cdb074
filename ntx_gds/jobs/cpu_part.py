"""Divides a node's cores among the workers of its GPUs, so that no two pin threads to one core."""

import os
from dataclasses import replace
from typing import NamedTuple

from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.native.cpus import choose_cpus


class CpuPart(NamedTuple):
    """Says which of a node's workers this one is."""

    worker_index: int = 0
    num_workers: int = 1


def confine_to_part(part: CpuPart, settings: Settings) -> Settings:
    """Confines the calling thread, and all that it starts, to a worker's own cores.

    Returns the settings to run with. They have no threads if the node has too few cores to divide.
    """
    if part.num_workers == 1 or settings.threads == 0:
        return settings
    cores = choose_cpus(None, pci_bus_id=None)
    cores_per_worker = len(cores) // part.num_workers
    if settings.threads is not None and settings.threads > cores_per_worker:
        raise NtxError(
            f"--threads {settings.threads} applies to each of this node's {part.num_workers} "
            f"GPUs, which share {len(cores)} cores. "
            f"Pass --threads {cores_per_worker} or less, or leave it out."
        )
    if not cores_per_worker:
        return replace(settings, threads=0)
    # Dealing them in turn gives each worker some cores on its own GPU's socket.
    os.sched_setaffinity(0, cores[part.worker_index :: part.num_workers])
    return settings

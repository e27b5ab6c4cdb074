"""Measures how fast the workers multiply by weights in RAM."""

import time
from collections.abc import Sequence
from contextlib import closing

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.errors import NtxError
from ntx_gds.io.host_memory import available_ram, host_array, touch
from ntx_gds.modelfile.tensor_types import BLOCK_SIZES
from ntx_gds.native.mailbox import (
    INPUTS_OFFSET,
    RESULT_BUFFERS,
    JobKind,
    JobMatrix,
    Mailbox,
    mailbox_bytes,
)
from ntx_gds.native.workers import MailboxWorkers
from ntx_gds.sizes import MIB

_COLUMNS = 4096
# The weights must be several times as large as the caches, which reach 20 MB for a server's core.
_WEIGHT_BYTES_PER_CPU = 128 * MIB
_MIN_COUNTED_CPUS = 4
_MIN_WEIGHT_BYTES = 64 * MIB
# In every type, this byte makes scales that are normal numbers. Subnormal ones can be slow.
_WEIGHT_BYTE = 0x3C
_POLL_S = 0.0002
_GIVE_UP_S = 10.0


def measure_gb_s(
    cpus: Sequence[int], weight_type: Type, memory: Array | None = None, seconds: float = 0.1
) -> float:
    """Returns the rate of workers on these CPUs for one input, in GB/s of weights. Without CPUs it
    is 0. The caller mostly sleeps, and the pauses between jobs do not count.

    Args:
        memory: Bytes to read as weights, by default new `probe_weights`. They should be
            far more than the caches hold, and must have been written: untouched pages are all one
            page of zeros. They are not changed.
    """
    if not cpus:
        return 0.0
    weights = probe_weights(len(cpus)) if memory is None else memory
    block_values, block_bytes = BLOCK_SIZES[weight_type]
    rows = weights.nbytes // (_COLUMNS // block_values * block_bytes)
    if rows == 0 or not weights.flags.c_contiguous:
        raise ValueError("the memory must be contiguous, and hold at least a row of weights")

    mailbox_memory = host_array(mailbox_bytes(_COLUMNS, rows))
    touch(mailbox_memory)
    mailbox = Mailbox.from_buffer(mailbox_memory.data)
    mailbox.job.kind = JobKind.MATRICES
    mailbox.job.matrices[0] = JobMatrix(weights.ctypes.data, weight_type, rows, _COLUMNS)
    mailbox_memory[INPUTS_OFFSET:].view(np.float32)[:_COLUMNS] = 1

    # Under SCHED_IDLE, other programs could hold up this short measurement for seconds.
    workers = MailboxWorkers(mailbox_memory, _COLUMNS, rows, cpus, yield_cpus=False)
    with closing(workers):
        _post_jobs(workers, mailbox, seconds)
    counters = workers.counters()
    if weight_type not in counters.nbytes:
        raise NtxError(
            f"The CPU's cores computed nothing of {weight_type.name} within {_GIVE_UP_S:g} s. "
            "Pass --threads 0 to do without them."
        )
    return counters.nbytes[weight_type] / counters.job_s / 1e9


def probe_weights(num_cpus: int) -> Array:
    """Returns bytes that are valid weights of any type, and too many for these CPUs' caches."""
    wanted_bytes = max(num_cpus, _MIN_COUNTED_CPUS) * _WEIGHT_BYTES_PER_CPU
    nbytes = max(min(wanted_bytes, available_ram() // 2), _MIN_WEIGHT_BYTES)
    weights = host_array(nbytes)
    touch(weights)
    weights.fill(_WEIGHT_BYTE)
    return weights


def _post_jobs(workers: MailboxWorkers, mailbox: Mailbox, seconds: float) -> None:
    """Posts the mailbox's job again and again. The last one may be left unfinished."""
    workers.begin_pass()
    start = time.monotonic()
    while True:
        if mailbox.done // RESULT_BUFFERS == mailbox.posted:
            mailbox.posted += 1
        time.sleep(_POLL_S)
        elapsed_s = time.monotonic() - start
        if elapsed_s >= seconds and (workers.counters().nbytes or elapsed_s >= _GIVE_UP_S):
            return

"""Connects the native workers to the device, through a mailbox in pinned RAM."""

from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.cores import HANDOFF_TOTALS, CoreLink
from ntx_gds.backend.tensor import Tensor
from ntx_gds.native.mailbox import mailbox_bytes, padded_floats
from ntx_gds.native.workers import MailboxWorkers
from ntx_gds.sizes import round_up
from ntx_gds.weights.cores.balance import PassWork

# A display's watchdog allows a kernel some seconds, and a job takes the cores a few milliseconds.
PATIENCE_S = 0.05
_SECTION_ALIGNMENT = 128


class JobSizes(NamedTuple):
    """Says how many floats the largest job takes and gives."""

    input_floats: int
    result_floats: int


class CoreWorkers:
    """Owns the threads, and the pinned RAM that they and the kernels share.

    Close it before the weights in RAM are freed, since a descheduled thread may still read them.

    Attributes:
        link: The ops hand work over through it.
        expert_shares: float32 [MoE layer]. Kernels read each layer's share from here.
        mapped_shares: The same, as kernels address it.
        mapped_totals: Kernels write their totals here.
    """

    def __init__(
        self, backend: Backend, sizes: JobSizes, num_moe_layers: int, handoff: Tensor
    ) -> None:
        input_floats = padded_floats(sizes.input_floats)
        result_floats = padded_floats(sizes.result_floats)
        totals_start = round_up(mailbox_bytes(input_floats, result_floats), _SECTION_ALIGNMENT)
        shares_start = totals_start + _SECTION_ALIGNMENT
        memory, mapped = backend.alloc_mapped(shares_start + 4 * num_moe_layers)

        backend.from_host(np.zeros(handoff.nbytes, np.uint8), handoff)
        self.link = CoreLink(mapped, handoff, input_floats, result_floats, PATIENCE_S)
        self.expert_shares: Array = memory[shares_start:].view(np.float32)
        self.mapped_shares = mapped.view(shares_start, (num_moe_layers,), Type.F32)
        self.mapped_totals = mapped.view(totals_start, (HANDOFF_TOTALS.itemsize,))
        self._totals = memory[totals_start:][: HANDOFF_TOTALS.itemsize].view(HANDOFF_TOTALS)

        self._threads = MailboxWorkers(
            memory[:totals_start], input_floats, result_floats, backend.worker_cpus
        )
        self._taken_totals = self._totals.copy()
        self._taken_counters = self._threads.counters()

    def close(self) -> None:
        self._threads.close()

    def begin_pass(self) -> int:
        """Wakes the threads. Returns the number that `CoreOps.end_core_pass` must be given."""
        return self._threads.begin_pass()

    @property
    def expert_bytes(self) -> int:
        """Returns the bytes of experts that the cores took in all passes that have ended."""
        return int(self._totals["core_expert_bytes"][0])

    @property
    def late_passes(self) -> int:
        """Returns the number of passes in which the device gave up waiting."""
        return int(self._totals["late_passes"][0])

    def take_work(self) -> PassWork:
        """Returns the work since the last call. Of the link's, it has only fetches of experts."""
        totals = self._totals.copy()
        counters = self._threads.counters()
        old_totals = self._taken_totals
        old = self._taken_counters
        self._taken_totals = totals
        self._taken_counters = counters
        return PassWork(
            link_bytes=int(totals["link_bytes"][0] - old_totals["link_bytes"][0]),
            link_s=int(totals["link_ns"][0] - old_totals["link_ns"][0]) / 1e9,
            job_s=counters.job_s - old.job_s,
            core_bytes={
                dtype: counters.nbytes.get(dtype, 0) - old.nbytes.get(dtype, 0)
                for dtype in counters.busy_s
            },
            thread_s={
                dtype: busy_s - old.busy_s.get(dtype, 0.0)
                for dtype, busy_s in counters.busy_s.items()
            },
        )

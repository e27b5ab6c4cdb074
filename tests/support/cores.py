"""Opens backends that have CPU workers beside them, and takes the tuning of their share away."""

import os
from functools import partial

from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.native.workers import MailboxWorkers
from ntx_gds.weights.cores import workers
from ntx_gds.weights.cores.balance import Balance
from ntx_gds.weights.cores.trial import CoreTrial
from tests.support.backends import make_backend

_NUM_WORKERS = 3
_PATIENCE_S = 120  # Other tests may keep every core busy.


def backend_with_cores(name, reporter=None):
    """Opens the backend `emulated` or `gpu`, with a few workers."""
    backend = make_backend(name, reporter)
    backend.alloc_granularity = ALIGNMENT  # A tiny model would fit in what a GPU rounds up.
    cpus = sorted(os.sched_getaffinity(0))
    first = os.getpid() % len(cpus)  # Tests that run at once should not all take the same CPUs.
    backend.worker_cpus = (cpus[first:] + cpus[:first])[:_NUM_WORKERS]
    return backend


def force_share(patch, share):
    """Gives the cores this share in every pass that can have them. It may be called again."""
    patch.setattr(Balance, "share", lambda balance, matrices: share)
    patch.setattr(CoreTrial, "uses_cores", True)


def configure_workers(patch, *, instruction_set=None, patience_s=_PATIENCE_S):
    """Applies to the models that are loaded from now on."""
    patch.setattr(workers, "PATIENCE_S", patience_s)
    with_set = partial(MailboxWorkers, instruction_set=instruction_set, yield_cpus=False)
    patch.setattr(workers, "MailboxWorkers", with_set)

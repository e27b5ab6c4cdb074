"""This runs ntx-gds with little patience for a silent Ray worker.

    python -m tests.support.impatient PING_TIMEOUT_S GATE ARGUMENTS

While the file GATE exists, each worker that has loaded waits in its step, as in a slow pass.
"""

import os
import sys
import threading
import time

from ntx_gds.cli.app import main
from ntx_gds.jobs import dispatch
from ntx_gds.jobs.actor import Actor as RealActor

if __name__ == "__main__":
    ping_timeout_s = float(sys.argv.pop(1))
    gate = sys.argv.pop(1)

    class Actor(RealActor):
        def load(self, *arguments):
            self.loading_thread = threading.get_ident()
            return super().load(*arguments)

        def step(self, items):
            assert threading.get_ident() == self.loading_thread  # The engine needs this.
            while os.path.exists(gate):
                time.sleep(0.05)
            return super().step(items)

    dispatch.Actor = Actor
    dispatch.LATE_STEP_S = 1.0
    dispatch.PING_TIMEOUT_S = ping_timeout_s
    main()

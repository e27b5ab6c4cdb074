"""Runs `apply` or `revert`, and dies by SIGKILL just before its Nth step: killed_run.py ROOT ACTION RECIPE N."""

import os
import signal
import sys
from pathlib import Path

from tests.system.patching.systems import System


def is_step(root, event, arguments):
    """A program that changes something, or a change to the journal or to a file outside our own folder."""
    if event == "subprocess.Popen":
        return not {"modinfo", "nvidia-smi"} & set(arguments[1])
    if event not in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
        return False
    path = str(arguments[1 if event == "os.rename" else 0])
    return path.endswith("journal.json") or (
        path.startswith(root) and "/var/lib/ntx-gds" not in path
    )


def main(root, action, recipe, fatal_step):
    steps = 0

    def count(event, arguments):
        nonlocal steps
        if is_step(root, event, arguments) and (steps := steps + 1) == int(fatal_step):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    getattr(System(Path(root)), action)(recipe)


if __name__ == "__main__":
    main(*sys.argv[1:])

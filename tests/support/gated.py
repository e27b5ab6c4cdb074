"""The program, with passes that a test can hold or break: python -m tests.support.gated FOLDER ARGUMENTS.

While FOLDER has a file `load` or `pass`, that work waits, and `load.held` or `pass.held` says so. A number in
`pass` lets so many go first. With a file `crash`, a pass raises. The server's limits can be set in `limits.json`.
"""

import json
import sys
import time
from pathlib import Path

from ntx_gds.cli.app import main
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.server import limits
from ntx_gds.weights.store import WeightStore

_passes = 0


def _wait(gate):
    try:
        while _passes >= int(gate.read_text() or 0):
            gate.with_suffix(".held").touch()
            time.sleep(0.02)
    except FileNotFoundError:
        pass
    gate.with_suffix(".held").unlink(missing_ok=True)


def _install(folder):
    load, forward = WeightStore.load, ModelRunner.forward

    def gated_load(*arguments, **options):
        load(*arguments, **options)
        _wait(folder / "load")

    def gated_forward(*arguments, **options):
        global _passes
        _wait(folder / "pass")
        _passes += 1
        if (folder / "crash").exists():
            raise OSError(5, "Input/output error")
        return forward(*arguments, **options)

    WeightStore.load, ModelRunner.forward = gated_load, gated_forward
    if (changes := folder / "limits.json").exists():
        vars(limits).update(json.loads(changes.read_text()))


if __name__ == "__main__":
    _install(Path(sys.argv.pop(1)))
    main()

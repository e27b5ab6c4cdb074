"""This runs ntx-gds with a load and passes that a test can hold or break.

    python -m tests.support.gated FOLDER ARGUMENTS

Files in FOLDER control it:

    load         While this exists, loading does not finish. `load.held` says that it is waiting.
    pass         While this exists, no pass starts. `pass.held` says that one is waiting.
                 If it holds a number, that many passes go first.
    crash        While this exists, a pass raises an OSError.
    bad_drive    While this exists, the CPU backend's reads of weights fail.
    save_s       This overrides the seconds between saves of the experts' use counts.
    limits.json  This overrides values of ntx_gds.server.limits.
    answers      If this folder exists, the model says what is queued in it (scripted_logits.py).
"""

import json
import sys
import time
from pathlib import Path

from ntx_gds.cli.app import main
from ntx_gds.io import reader
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.server import limits
from ntx_gds.weights.experts import warm_start
from ntx_gds.weights.store import WeightStore
from tests.support import scripted_logits

_num_passes = 0


def _is_closed(gate):
    try:
        passes_allowed = int(gate.read_text() or 0)
    except FileNotFoundError:
        return False
    return _num_passes >= passes_allowed


def _wait_at(gate):
    held_flag = gate.with_suffix(".held")
    while _is_closed(gate):
        held_flag.touch()
        time.sleep(0.02)
    held_flag.unlink(missing_ok=True)


def _install_gates(folder):
    real_load = WeightStore.load
    real_forward = ModelRunner.forward
    real_read = reader._pread_all

    def gated_load(*arguments, **options):
        real_load(*arguments, **options)
        _wait_at(folder / "load")

    def gated_forward(*arguments, **options):
        global _num_passes
        _wait_at(folder / "pass")
        _num_passes += 1
        if (folder / "crash").exists():
            raise OSError(5, "Input/output error")
        return real_forward(*arguments, **options)

    def gated_read(*arguments):
        if (folder / "bad_drive").exists():
            raise OSError(5, "Input/output error")
        return real_read(*arguments)

    reader._pread_all = gated_read
    WeightStore.load = gated_load
    ModelRunner.forward = gated_forward


def _override_limits(path):
    if path.exists():
        vars(limits).update(json.loads(path.read_text()))


def _override_save_interval(path):
    if path.exists():
        warm_start.SAVE_INTERVAL_S = float(path.read_text())


if __name__ == "__main__":
    control_folder = Path(sys.argv.pop(1))
    _install_gates(control_folder)
    _override_limits(control_folder / "limits.json")
    _override_save_interval(control_folder / "save_s")
    if (control_folder / "answers").exists():
        scripted_logits.install(control_folder, model=Path(sys.argv[sys.argv.index("-m") + 1]))
    main()

"""Kills real processes while they work through the real dkms, and tests the recovery."""

import itertools
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.report import Reporter
from ntx_gds.system.patching import actions, journal
from ntx_gds.system.patching.recipe import find_recipe
from tests.system.patching.systems import CONFIG, KERNEL, PFN

pytestmark = pytest.mark.slow

MODULE = f"/lib/modules/{KERNEL}/updates/dkms/standin.ko"


def killed(system, action, recipe, step):
    """Runs the action in a process that dies before that step. Returns False if it ends first."""
    module = "tests.system.patching.killed_run"
    command = [sys.executable, "-m", module, system.root, action, recipe, str(step)]
    status = subprocess.run(command, cwd=Path(__file__).parents[3]).returncode
    assert status in (0, -signal.SIGKILL)
    return status != 0


def modules(snapshot):
    return {path: state for path, state in snapshot.items() if path.endswith(".ko")}


@pytest.mark.parametrize(("recipe", "steps"), [(PFN, 13), (CONFIG, 6)])
def test_a_kill_at_each_step_of_apply_is_recovered(real, recipe, steps):
    before = real.snapshot()
    crashes = []
    for step in itertools.count(1):
        real.restore("fresh")
        if not killed(real, "apply", recipe, step):
            break
        crashes.append(modules(real.snapshot()))
        assert real.status(recipe).state == ("interrupted" if step > 1 else "available")
        assert not real.revert(recipe).changed
        assert real.snapshot() == before, f"step {step}"
    assert len(crashes) == steps
    old = modules(before)
    new = modules(real.snapshot())
    for crash in crashes:
        for path in old:
            assert crash[path] in (old[path], new[path]), "a module was not whole"


@pytest.mark.parametrize(("recipe", "steps"), [(PFN, 13), (CONFIG, 7)])
def test_a_kill_at_each_step_of_revert_is_recovered(real, recipe, steps):
    before = real.snapshot()
    real.apply(recipe)
    real.save("applied")
    for step in itertools.count(1):
        real.restore("applied")
        if not killed(real, "revert", recipe, step):
            break
        real.revert(recipe)
        assert real.snapshot() == before, f"step {step}"
        assert real.status(recipe).state == "available"
    assert step - 1 == steps


def test_recovery_can_itself_be_killed(real):
    before = real.snapshot()
    assert killed(real, "apply", PFN, 13)
    real.save("crashed")
    for step in itertools.count(1):
        real.restore("crashed")
        if not killed(real, "revert", PFN, step):
            break
        real.revert(PFN)
        assert real.snapshot() == before, f"step {step}"
    assert step > 8


def test_recovery_comes_before_any_other_recipe_and_spares_newer_modules(real):
    assert killed(real, "apply", PFN, 13)
    real.write(MODULE, "from an upgrade")
    with pytest.raises(NtxError, match="has not finished"):
        real.apply(CONFIG, dry_run=True)
    actions.apply(real, find_recipe(CONFIG), lambda plan: False, Reporter())
    assert journal.load_journal(real) == journal.Journal()
    assert real.text(MODULE) == "from an upgrade"


def start_and_hold_the_build(system):
    """Starts `apply`, and returns its process once the build waits for /tmp/hold to go."""
    system.write("/tmp/hold", "")
    process = system.start("apply", PFN, "--yes")
    while not system.exists("/tmp/holding"):
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    return process


def test_the_next_apply_waits_for_an_orphaned_build_and_finishes(real):
    first = start_and_hold_the_build(real)
    first.kill()
    first.communicate()
    second = real.start("apply", PFN, "--yes")
    first_line = second.stderr.readline()
    real.path("/tmp/hold").unlink()
    second.communicate()
    assert first_line.startswith("Waiting for another")
    assert second.returncode == 0
    assert real.tags() == ["ntx_gds_follow_pfn"]


def test_ctrl_c_during_the_build_rolls_back_at_once(real):
    before = real.snapshot()
    process = start_and_hold_the_build(real)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode != 0
    assert real.snapshot() == before
    assert real.status(PFN).state == "available"
    assert real.apply(CONFIG).changed  # The build has released the lock.

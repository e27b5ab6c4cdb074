"""Plans a revert from the journal alone, so that it does not depend on today's recipes."""

from ntx_gds.errors import NtxError
from ntx_gds.system.patching import dkms, files, journal
from ntx_gds.system.patching.dkms import Build, Driver
from ntx_gds.system.patching.journal import Change, Journal, Record
from ntx_gds.system.patching.machine import Machine
from ntx_gds.system.patching.plan import Plan
from ntx_gds.system.patching.recipe import module_tag
from ntx_gds.system.patching.refresh import initramfs_command
from ntx_gds.system.patching.source_plan import require_buildable
from ntx_gds.system.patching.transaction import Edit, needs_undo


def plan_revert(machine: Machine, book: Journal, record: Record) -> Plan:
    texts = [change for change in reversed(record.changes) if change.kernel is None]
    for change in texts:
        if (later := book.latest(change.path)[0]) is not record:
            raise NtxError(f"{later.recipe} was applied on top of {record.recipe}. Revert {later.recipe} first.")
    edits = _undo(machine, texts)
    driver = recorded_driver(machine, record)
    restored, rebuilds = _modules(machine, record, driver) if driver else ([], [])
    boot_files_change = restored or rebuilds or record.driver is None
    initramfs = initramfs_command(machine) if boot_files_change else None
    warnings = [f"{c.path} has been deleted, and stays so." for c in texts if c.before and not machine.exists(c.path)]
    return Plan(edits, driver, rebuilds, restored, initramfs, warnings)


def recorded_driver(machine: Machine, record: Record) -> Driver | None:
    """None once DKMS has dropped that version: the modules at the recorded paths are then another driver's."""
    if record.driver is None:
        return None
    return next((driver for driver in dkms.drivers(machine) if str(driver) == record.driver), None)


def _modules(machine: Machine, record: Record, driver: Driver) -> tuple[list[Edit], list[Build]]:
    """Saved modules go back. One that DKMS has since built with the patch has no saved copy, and is rebuilt."""
    recorded = {change.path: change for change in record.changes}
    restored, rebuilds = [], []
    for build in driver.builds:
        modules = dkms.module_files(machine, driver, build) if build.kernel in record.depmod else {}
        paths = [path for copies in modules.values() for path in copies]
        if paths and all(path in recorded and _as_written(machine, recorded[path]) for path in paths):
            restored += _undo(machine, [recorded[path] for path in paths])
        elif any(dkms.field_values(machine, driver.module_folder(build), module_tag(record.recipe))):
            require_buildable(machine, driver, build)
            rebuilds.append(build)
    return restored, rebuilds


def _as_written(machine: Machine, change: Change) -> bool:
    return change.after is not None and files.current_digest(machine.path(change.path)) == change.after.sha256


def _undo(machine: Machine, changes: list[Change]) -> list[Edit]:
    return [
        Edit(
            change.path,
            files.read(machine.path(change.path)),
            journal.saved_copy(machine, change.path, change.before) if change.before else None,
            change.kernel,
            change.before,
        )
        for change in changes
        if needs_undo(machine, change)
    ]

"""The state of each recipe. Reading it needs no root and changes nothing."""

from dataclasses import dataclass
from typing import Literal

from ntx_gds.errors import NtxError
from ntx_gds.system.patching import dkms, files, gpus, journal, modprobe
from ntx_gds.system.patching.journal import Journal, Record
from ntx_gds.system.patching.machine import Machine
from ntx_gds.system.patching.plan import NothingToDo, Plan
from ntx_gds.system.patching.recipe import Recipe, SourcePatch, all_recipes
from ntx_gds.system.patching.revert_plan import recorded_driver
from ntx_gds.system.patching.settings_plan import plan_settings
from ntx_gds.system.patching.source_plan import plan_source

State = Literal["available", "not-needed", "unavailable", "applied", "edited", "stale", "interrupted", "unknown"]


@dataclass(frozen=True)
class Status:
    name: str
    purpose: str
    versions: str
    state: State
    detail: str
    reboot_pending: bool


def statuses(machine: Machine) -> list[Status]:
    return [status_of(machine, recipe) for recipe in all_recipes()]


def status_of(machine: Machine, recipe: Recipe) -> Status:
    reboot_pending = False
    try:
        book = journal.load(machine)
        reboot_pending = _reboot_pending(machine, book, recipe)
        state, detail = _state(machine, book, recipe)
    except (NtxError, OSError) as error:
        state, detail = "unknown", str(error)
    return Status(recipe.name, recipe.purpose, recipe.versions, state, detail, reboot_pending)


def plan_apply(machine: Machine, recipe: Recipe) -> Plan | NothingToDo:
    if isinstance(recipe.change, SourcePatch):
        return plan_source(machine, recipe, recipe.change)
    return plan_settings(machine, recipe.change)


def applied_state(machine: Machine, book: Journal, record: Record) -> tuple[State, str]:
    again = f"Run `ntx-gds patch revert {record.recipe}`, then apply it again if it is still needed."
    driver = recorded_driver(machine, record)
    if record.driver and not (driver and driver in dkms.drivers_in_use(machine)):
        return "stale", f"{record.recipe} was applied to {record.driver}, which is no longer the driver. {again}"
    for path in (change.path for change in record.changes if change.kernel is None):
        expected = book.latest(path)[1].after
        if files.current_digest(machine.path(path)) != (expected.sha256 if expected else None):
            return "edited", f"{path} was edited or deleted after {record.recipe} was applied. {again}"
    if driver:
        return _modules_state(machine, record, driver)
    ours = modprobe.registry_keys(modprobe.options_in(machine, modprobe.OUR_PATH))
    others = modprobe.registry_keys(modprobe.foreign_options(machine))
    if hidden := [pair for key, pair in others.items() if key not in ours]:
        return "stale", f"{modprobe.OUR_PATH} hides registry keys that were set later: {', '.join(hidden)}. {again}"
    return "applied", _liveness(machine, ours)


def _state(machine: Machine, book: Journal, recipe: Recipe) -> tuple[State, str]:
    if book.pending and book.pending.recipe == recipe.name:
        return "interrupted", "A run has not finished. If it is over, `apply` or `revert` recovers; do that first."
    if record := book.record_of(recipe.name):
        return applied_state(machine, book, record)
    try:
        plan = plan_apply(machine, recipe)
    except NtxError as refusal:
        return "unavailable", str(refusal)
    if isinstance(plan, NothingToDo):
        return "not-needed", plan.reason
    return "available", " ".join([*plan.warnings, f"See `ntx-gds patch apply {recipe.name} --dry-run`."])


def _modules_state(machine: Machine, record: Record, driver: dkms.Driver) -> tuple[State, str]:
    try:
        for build in driver.builds:
            if build.kernel in record.depmod:
                dkms.module_files(machine, driver, build)
    except NtxError as error:
        return "edited", str(error)
    return "applied", f"DKMS builds {driver} with it."


def _liveness(machine: Machine, keys: dict[str, str]) -> str:
    driver = gpus.loaded_driver(machine)
    if driver is None:
        return "The driver is not loaded. If it fails to start, revert this recipe."
    missing = [pair for pair in keys.values() if pair not in (driver.live_keys or "").split(";")]
    return f"The loaded driver lacks {', '.join(missing)}." if missing else "The loaded driver has the keys."


def _reboot_pending(machine: Machine, book: Journal, recipe: Recipe) -> bool:
    if machine.boot_id and book.changed_in_boot.get(recipe.name) == machine.boot_id:
        return True
    loaded = gpus.loaded_driver(machine)
    if loaded is None:
        return False
    on_disk = {d.version for d in dkms.drivers(machine) for b in d.builds if b.installed and b.kernel == machine.kernel}
    return bool(on_disk) and loaded.version not in on_disk

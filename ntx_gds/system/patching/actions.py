"""`apply` and `revert`: recover, plan, ask, and carry the plan out."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ntx_gds.errors import NtxError
from ntx_gds.report import Reporter
from ntx_gds.system.patching import dkms, files, journal, secure_boot
from ntx_gds.system.patching.dkms import Build, Driver
from ntx_gds.system.patching.journal import LOG, Journal
from ntx_gds.system.patching.machine import Machine
from ntx_gds.system.patching.plan import NothingToDo, Plan
from ntx_gds.system.patching.recipe import Recipe, find_recipe, module_tag
from ntx_gds.system.patching.revert_plan import plan_revert
from ntx_gds.system.patching.status import applied_state, plan_apply
from ntx_gds.system.patching.transaction import STAGE, Edit, Transaction, locked, roll_back

# Shows the plan and says whether to go ahead.
Confirm = Callable[[Plan], bool]


@dataclass(frozen=True)
class Outcome:
    changed: bool
    detail: str
    diff: str = ""


def apply(machine: Machine, recipe: Recipe, confirm: Confirm, reporter: Reporter, *, dry_run: bool = False) -> Outcome:
    book = _recovered(machine, reporter, dry_run)
    if record := book.record_of(recipe.name):
        state, detail = applied_state(machine, book, record)
        if state != "applied":
            raise NtxError(detail)
        return Outcome(False, f"{recipe.name} is already applied. {detail}")
    plan = plan_apply(machine, recipe)
    if isinstance(plan, NothingToDo):
        return Outcome(False, f"{recipe.name} is not needed. {plan.reason}")
    if not _agreed(machine, plan, confirm, dry_run):
        return Outcome(False, "Nothing was changed.", plan.diff())
    with _transaction(machine, book, recipe.name, plan, reporter) as transaction:
        _carry_out(transaction, plan, patched=True)
        transaction.commit_apply()
    return Outcome(True, f"{recipe.name} is applied. It takes effect when you reboot.", plan.diff())


def revert(machine: Machine, name: str, confirm: Confirm, reporter: Reporter, *, dry_run: bool = False) -> Outcome:
    book = _recovered(machine, reporter, dry_run)
    record = book.record_of(name)
    if record is None:
        return Outcome(False, f"{find_recipe(name).name} is not applied.")
    plan = plan_revert(machine, book, record)
    if not _agreed(machine, plan, confirm, dry_run):
        return Outcome(False, "Nothing was changed.", plan.diff())
    with _transaction(machine, book, name, plan, reporter) as transaction:
        _carry_out(transaction, plan, patched=False)
        transaction.commit_revert(record)
    return Outcome(True, f"{name} is reverted. That takes effect when you reboot.", plan.diff())


def _recovered(machine: Machine, reporter: Reporter, dry_run: bool) -> Journal:
    book = journal.load(machine)
    if book.pending is None:
        return book
    if dry_run:
        raise NtxError(f"A run of {book.pending.recipe} has not finished. Run without --dry-run to recover it first.")
    _require_root(machine)
    with locked(machine, reporter):
        if pending := journal.load(machine).pending:
            reporter.note(f"Recovering from an interrupted run of {pending.recipe}.")
            roll_back(machine, reporter)
        return journal.load(machine)


def _agreed(machine: Machine, plan: Plan, confirm: Confirm, dry_run: bool) -> bool:
    if not dry_run:
        _require_root(machine)
    return confirm(plan) and not dry_run


def _require_root(machine: Machine) -> None:
    if machine.root == Path("/") and os.geteuid() != 0:
        raise NtxError("Changing the driver needs root. Run this command with sudo, or add --dry-run to only look.")


@contextmanager
def _transaction(machine: Machine, book: Journal, name: str, plan: Plan, reporter: Reporter) -> Iterator[Transaction]:
    with locked(machine, reporter):
        if journal.load(machine) != book:
            raise NtxError("Another `ntx-gds patch` ran since this plan was made. Run this command again.")
        files.replace(machine.path(LOG), b"", 0o644)
        try:
            yield Transaction(machine, name, str(plan.driver) if plan.driver else None, reporter)
        except (NtxError, OSError) as error:
            roll_back(machine, reporter)
            cause = error if isinstance(error, NtxError) else f"{error}."
            raise NtxError(f"{cause} Everything was rolled back.") from None
        except BaseException:
            roll_back(machine, reporter)
            raise
        roll_back(machine, reporter)  # after a commit, this only finishes and tidies


def _carry_out(transaction: Transaction, plan: Plan, *, patched: bool) -> None:
    modules = list(plan.restored_modules)
    if plan.driver:
        transaction.write(plan.edits)
        for build in plan.rebuilds:
            modules += _rebuild(transaction, plan.driver, build, patched)
    transaction.write(modules if plan.driver else plan.edits, initramfs=plan.initramfs is not None)


def _rebuild(transaction: Transaction, driver: Driver, build: Build, patched: bool) -> list[Edit]:
    machine = transaction.machine
    with transaction.reporter.progress(f"Building {driver} for kernel {build.kernel}", None):
        folder = dkms.build_aside(machine, driver, build, STAGE)
    targets = dkms.module_files(machine, driver, build)
    if machine.names(folder, "*.ko*") != sorted(targets):
        raise NtxError(
            f"The new build's module files are named differently from those installed for kernel {build.kernel}. "
            f"Run `dkms build --force {driver} -k {build.kernel}`, then `dkms install` likewise, and try again."
        )
    _check_modules(machine, folder, transaction.record.recipe, patched)
    return [
        Edit(path, files.read(machine.path(path)), machine.path(f"{folder}/{name}").read_bytes(), build.kernel)
        for name, copies in targets.items()
        for path in copies
    ]


def _check_modules(machine: Machine, folder: str, recipe: str, patched: bool) -> None:
    if any(dkms.field_values(machine, folder, module_tag(recipe))) != patched:
        raise NtxError(
            f"DKMS built the driver {'without' if patched else 'with'} {recipe}. "
            "Look for another file in /etc/dkms that sets PATCH or MAKE."
        )
    if secure_boot.signatures_required(machine) and not all(dkms.field_values(machine, folder, "sig_id")):
        raise NtxError(
            f"DKMS did not sign the modules, so Secure Boot would reject them; see {LOG}. "
            "Check sign_file and mok_signing_key in /etc/dkms/framework.conf."
        )

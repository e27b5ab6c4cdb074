"""Changes files so that any interruption can be undone: each change reaches the journal first."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from posixpath import dirname

from ntx_gds.errors import NtxError
from ntx_gds.report import Reporter
from ntx_gds.system.patching import files, journal
from ntx_gds.system.patching.files import FileState
from ntx_gds.system.patching.journal import FOLDER, SAVED, Change, Record
from ntx_gds.system.patching.machine import Machine
from ntx_gds.system.patching.refresh import refresh

STAGE = f"{FOLDER}/build"


@dataclass(frozen=True)
class Edit:
    """A file's whole content now and afterwards; None is no file. `state` overrides the mode and owner."""

    path: str
    old: bytes | None
    new: bytes | None
    kernel: str | None = None
    state: FileState | None = None


@contextmanager
def locked(machine: Machine, reporter: Reporter) -> Iterator[None]:
    files.make_folder(machine.path(FOLDER))
    descriptor = os.open(machine.path(f"{FOLDER}/lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            reporter.note("Waiting for another `ntx-gds patch`, or a build that one started, to end.")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        machine.inherited_fds = (descriptor,)
        yield
    finally:
        machine.inherited_fds = ()
        os.close(descriptor)


class Transaction:
    """Use it while holding the lock. Until it commits, `roll_back` undoes it, in this process or a later one."""

    def __init__(self, machine: Machine, recipe: str, driver: str | None, reporter: Reporter) -> None:
        self.machine, self.reporter = machine, reporter
        self.journal = journal.load(machine)
        self.record = self.journal.pending = Record(recipe, driver)

    def write(self, edits: Sequence[Edit], *, initramfs: bool = False) -> None:
        """`initramfs` says that it must be rebuilt from here on, whether the run goes forward or back."""
        changes = [self._prepare(edit) for edit in edits]
        folders = {folder for edit in edits if edit.new is not None for folder in self._missing_folders(edit.path)}
        self.record.changes += changes
        self.record.folders += sorted(folders)
        self.record.depmod = sorted({change.kernel for change in self.record.changes if change.kernel})
        self.record.initramfs |= initramfs
        journal.store(self.machine, self.journal)
        for change in changes:
            _put(self.machine, change.path, change.after)

    def commit_apply(self) -> None:
        refresh(self.machine, self.record, self.reporter)
        self.journal.applied.append(self.record)
        self._commit(None)

    def commit_revert(self, undone: Record) -> None:
        """Commits before the refresh, so that its failure cannot bring back a setting that stops the GPU."""
        self.journal.applied.remove(undone)
        self._commit(replace(self.record, changes=[], folders=undone.folders))

    def _commit(self, left_to_do: Record | None) -> None:
        self.journal.pending = left_to_do
        self.journal.changed_in_boot[self.record.recipe] = self.machine.boot_id
        journal.store(self.machine, self.journal)

    def _prepare(self, edit: Edit) -> Change:
        path = self.machine.path(edit.path)
        if files.read(path) != edit.old:
            raise NtxError(f"{edit.path} changed while this command was running. Run it again.")
        for data in (edit.old, edit.new):
            if data is not None:
                journal.save_copy(self.machine, data)
        before = None if edit.old is None else files.state_for(path, edit.old)
        after = None if edit.new is None else edit.state or files.state_for(path, edit.new)
        return Change(self.machine.resolve(edit.path), before, after, edit.kernel)

    def _missing_folders(self, path: str) -> Iterator[str]:
        path = self.machine.resolve(path)
        while not self.machine.exists(path := dirname(path)):
            yield path


def roll_back(machine: Machine, reporter: Reporter) -> None:
    """Undoes the pending record, if any, and tidies up. It is safe to interrupt and to repeat."""
    book = journal.load(machine)
    shutil.rmtree(machine.path(STAGE), ignore_errors=True)  # first: the disk may be full
    if record := book.pending:
        for change in [change for change in reversed(record.changes) if _needs_roll_back(machine, change)]:
            _put(machine, change.path, change.before)
        for change in record.changes:
            files.discard_draft(machine.path(change.path))
        for folder in sorted(record.folders, reverse=True):
            with suppress(OSError):  # someone else has put a file there
                machine.path(folder).rmdir()
        _refresh_restored(machine, record, reporter)
        book.pending = None
        journal.store(machine, book)
    journal.drop_unused_copies(machine, book)


def needs_undo(machine: Machine, change: Change) -> bool:
    """False if the file is back as it was, or someone has deleted it. Refuses if someone has edited it."""
    now = files.current_digest(machine.path(change.path))
    before, after = (state.sha256 if state else None for state in (change.before, change.after))
    if now == after:
        return now != before
    if now in (before, None):
        return False
    raise NtxError(
        f"{change.path} was edited after ntx-gds changed it, and undoing the change would lose that edit. "
        f"Move the edited file away{f' and copy {SAVED}/{after} to its place' if after else ''}, "
        "then run this command again."
    )


def _needs_roll_back(machine: Machine, change: Change) -> bool:
    if change.kernel and change.after:
        # A module with other bytes is from a driver upgrade since the interruption, and must stay.
        return files.current_digest(machine.path(change.path)) == change.after.sha256
    return needs_undo(machine, change)


def _refresh_restored(machine: Machine, record: Record, reporter: Reporter) -> None:
    try:
        refresh(machine, record, reporter)
    except NtxError as error:
        raise NtxError(
            f"{error} The files of {record.recipe} are restored, but the initramfs or module index may be out of "
            "date. Fix the cause (often a full /boot) and run this command again before you reboot."
        ) from None


def _put(machine: Machine, path: str, state: FileState | None) -> None:
    if state is None:
        files.remove(machine.path(path))
    else:
        files.make_folder(machine.path(path).parent)
        files.replace(machine.path(path), journal.saved_copy(machine, path, state), state.mode, (state.uid, state.gid))

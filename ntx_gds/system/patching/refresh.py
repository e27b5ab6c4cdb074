"""Regenerates what is derived from modules and their options: the module index and the initramfs."""

from ntx_gds.errors import NtxError
from ntx_gds.report import Reporter
from ntx_gds.system.patching.journal import LOG, Record
from ntx_gds.system.patching.machine import Machine

_INITRAMFS_COMMANDS = (
    ("update-initramfs", "-u", "-k", "all"),
    ("dracut", "--force", "--regenerate-all"),
    ("mkinitcpio", "-P"),
)


def initramfs_command(machine: Machine) -> tuple[str, ...] | None:
    """None on a machine that boots without an initramfs."""
    for command in _INITRAMFS_COMMANDS:
        if machine.has_program(command[0]):
            return command
    if images := machine.names("/boot", "initr*"):
        raise NtxError(
            f"/boot/{images[0]} may hold the driver and its options, and there is no tool to rebuild it. "
            "Install update-initramfs, dracut or mkinitcpio."
        )
    return None


def refresh(machine: Machine, record: Record, reporter: Reporter) -> None:
    for kernel in record.depmod:
        if machine.exists(f"/lib/modules/{kernel}"):
            _run(machine, ("depmod", "-a", kernel), reporter)
    if record.initramfs and (command := initramfs_command(machine)):
        _run(machine, command, reporter)


def _run(machine: Machine, command: tuple[str, ...], reporter: Reporter) -> None:
    with reporter.progress(f"Running {' '.join(command)}", None):
        if not machine.run(command, LOG):
            raise NtxError(f"`{' '.join(command)}` failed; {LOG} has its output.")

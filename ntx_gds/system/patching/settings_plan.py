"""Plans the P2PDMA settings: module options and cufile.json."""

import os
import re
from collections.abc import Iterator

from ntx_gds.errors import NtxError
from ntx_gds.system import jsonc
from ntx_gds.system.doctor.facts import version_numbers
from ntx_gds.system.patching import dkms, files, gpus, modprobe
from ntx_gds.system.patching.machine import Machine, decode, encode
from ntx_gds.system.patching.plan import Plan
from ntx_gds.system.patching.recipe import Settings
from ntx_gds.system.patching.refresh import initramfs_command
from ntx_gds.system.patching.transaction import Edit

_CUFILE_JSON = "/etc/cufile.json"
_SUBSYSTEMS = "/sys/class/nvme-subsystem"


def plan_settings(machine: Machine, settings: Settings) -> Plan:
    cards = gpus.all_gpus(machine)
    if not cards:
        raise NtxError("No NVIDIA GPU is visible on the PCI bus. Run this on the host that has the GPU.")
    _require_driver(machine, settings)
    for gpu in cards:
        gpus.require_full_bar1(gpu)
    _require_single_paths(machine)
    older = any(gpus.is_before_hopper(machine, gpu) for gpu in cards)
    keys = settings.registry | (settings.registry_before_hopper if older else {})
    edits = [_options(machine, keys), _cufile_json(machine, settings)]
    return Plan(
        edits=[edit for edit in edits if edit.old != edit.new],
        initramfs=initramfs_command(machine),
        warnings=list(_warnings(machine)),
    )


def _require_driver(machine: Machine, settings: Settings) -> None:
    driver = gpus.loaded_driver(machine)
    if driver is None:
        raise NtxError(
            "The NVIDIA driver is not loaded, so VRAM cannot be compared with BAR1. Install it, reboot, and try again."
        )
    if not driver.is_open or version_numbers(driver.version) < (settings.min_branch,):
        raise NtxError(
            f"P2PDMA needs the open driver {settings.min_branch} or later, and this is the "
            f"{'open' if driver.is_open else 'proprietary'} driver {driver.version}. Install a newer open driver."
        )


def _require_single_paths(machine: Machine) -> None:
    for subsystem in machine.names(_SUBSYSTEMS):
        controllers = [name for name in machine.names(f"{_SUBSYSTEMS}/{subsystem}") if re.fullmatch(r"nvme\d+", name)]
        if len(controllers) > 1:
            raise NtxError(
                f"{subsystem} is reached through {' and '.join(controllers)}, and turning multipath off would show "
                "its drives twice and end failover. Use the nvidia-fs route on this machine."
            )


def _options(machine: Machine, keys: dict[str, str]) -> Edit:
    if machine.exists(modprobe.OUR_PATH):
        raise NtxError(f"{modprobe.OUR_PATH} exists, but the journal has no record of it. Remove or rename it.")
    # Debian names the module after the DKMS package; elsewhere it is nvidia, whatever the package is called.
    renamed = [
        driver.name
        for driver in dkms.drivers(machine)
        if any(machine.names(driver.module_folder(build), f"{driver.name}.ko*") for build in driver.builds)
    ]
    return Edit(modprobe.OUR_PATH, None, encode(modprobe.our_file(machine, keys, renamed)))


def _cufile_json(machine: Machine, settings: Settings) -> Edit:
    path = machine.resolve(_CUFILE_JSON)
    old = files.read(machine.path(path))
    text = "{}\n" if old is None else decode(old)
    try:
        for switch in settings.cufile_switches:
            text = jsonc.switch_on(text, switch)
    except (ValueError, RecursionError) as error:
        raise NtxError(f"{path} is not valid for cuFile: {error}. Correct it, or move it away.") from None
    return Edit(path, old, encode(text))


def _warnings(machine: Machine) -> Iterator[str]:
    config = machine.text(f"/boot/config-{machine.kernel}")
    if config and "CONFIG_PCI_P2PDMA=y" not in config:
        yield f"Kernel {machine.kernel} lacks CONFIG_PCI_P2PDMA, so these settings gain nothing until you replace it."
    multipath = machine.text("/sys/module/nvme_core/parameters/multipath").strip() == "Y"
    if multipath and "/nvme-core.ko" in machine.text(f"/lib/modules/{machine.kernel}/modules.builtin"):
        yield "nvme_core is built in and ignores modprobe.d. Add nvme_core.multipath=N to the kernel command line."
    if os.environ.get("CUFILE_ENV_PATH_JSON", _CUFILE_JSON) != _CUFILE_JSON:
        yield f"CUFILE_ENV_PATH_JSON names a file other than {_CUFILE_JSON}. Set both switches there too, or unset it."

"""Plans the settings that P2PDMA needs: kernel module options and switches in cufile.json."""

import os
import re

from ntx_gds.errors import NtxError
from ntx_gds.system import jsonc
from ntx_gds.system.doctor.facts import version_numbers
from ntx_gds.system.patching import dkms, files, modprobe
from ntx_gds.system.patching.gpus import (
    all_gpus,
    is_before_hopper,
    loaded_driver,
    require_full_bar1,
)
from ntx_gds.system.patching.machine import Machine, decode, encode
from ntx_gds.system.patching.plan import Plan
from ntx_gds.system.patching.recipe import Settings
from ntx_gds.system.patching.refresh import initramfs_command
from ntx_gds.system.patching.transaction import Edit

_CUFILE_JSON = "/etc/cufile.json"
_NVME_SUBSYSTEMS = "/sys/class/nvme-subsystem"


def plan_settings(machine: Machine, settings: Settings) -> Plan:
    """Plans both edits. Raises NtxError if they could stop a GPU or disturb a drive."""
    gpus = all_gpus(machine)
    if not gpus:
        raise NtxError(
            "No NVIDIA GPU is visible on the PCI bus. Run this on the host that has the GPU."
        )
    _require_driver(machine, settings)
    for gpu in gpus:
        require_full_bar1(gpu)
    _require_single_path_drives(machine)

    keys = dict(settings.registry)
    if any(is_before_hopper(machine, gpu) for gpu in gpus):
        keys.update(settings.registry_before_hopper)
    edits = [_modprobe_edit(machine, keys), _cufile_json_edit(machine, settings)]
    return Plan(
        edits=[edit for edit in edits if edit.old != edit.new],
        initramfs=initramfs_command(machine),
        warnings=_warnings(machine),
    )


def _require_driver(machine: Machine, settings: Settings) -> None:
    driver = loaded_driver(machine)
    if driver is None:
        raise NtxError(
            "The NVIDIA driver is not loaded, so VRAM cannot be compared with BAR1. "
            "Install it, reboot, and try again."
        )
    if not driver.is_open or version_numbers(driver.version) < (settings.min_branch,):
        flavour = "open" if driver.is_open else "proprietary"
        raise NtxError(
            f"P2PDMA needs the open driver {settings.min_branch} or later, and this is the "
            f"{flavour} driver {driver.version}. Install a newer open driver."
        )


def _require_single_path_drives(machine: Machine) -> None:
    for subsystem in machine.names(_NVME_SUBSYSTEMS):
        names = machine.names(f"{_NVME_SUBSYSTEMS}/{subsystem}")
        controllers = [name for name in names if re.fullmatch(r"nvme\d+", name)]
        if len(controllers) > 1:
            raise NtxError(
                f"{subsystem} is reached through {' and '.join(controllers)}, and turning "
                "multipath off would show its drives twice and end failover. "
                "Use the nvidia-fs route on this machine."
            )


def _modprobe_edit(machine: Machine, keys: dict[str, str]) -> Edit:
    if machine.exists(modprobe.OUR_PATH):
        raise NtxError(
            f"{modprobe.OUR_PATH} exists, but the journal has no record of it. Remove or rename it."
        )
    # Debian names the module after the DKMS package. Elsewhere it is nvidia, whatever the package.
    module_names = []
    for driver in dkms.drivers(machine):
        folders = [driver.module_folder(build) for build in driver.builds]
        if any(machine.names(folder, f"{driver.name}.ko*") for folder in folders):
            module_names.append(driver.name)
    text = modprobe.our_file(machine, keys, module_names)
    return Edit(modprobe.OUR_PATH, old=None, new=encode(text))


def _cufile_json_edit(machine: Machine, settings: Settings) -> Edit:
    path = machine.resolve(_CUFILE_JSON)
    old = files.read(machine.path(path))
    text = "{}\n" if old is None else decode(old)
    try:
        for switch in settings.cufile_switches:
            text = jsonc.switch_on(text, switch)
    except (ValueError, RecursionError) as error:
        raise NtxError(
            f"{path} is not valid for cuFile: {error}. Correct it, or move it away."
        ) from None
    return Edit(path, old=old, new=encode(text))


def _warnings(machine: Machine) -> list[str]:
    """Lists the obstacles to P2PDMA that these settings cannot remove."""
    warnings = []
    kernel_config = machine.text(f"/boot/config-{machine.kernel}")
    if kernel_config and "CONFIG_PCI_P2PDMA=y" not in kernel_config:
        warnings.append(
            f"Kernel {machine.kernel} lacks CONFIG_PCI_P2PDMA, "
            "so these settings gain nothing until you replace it."
        )
    if machine.text("/sys/module/nvme_core/parameters/multipath").strip() == "Y":
        built_in_modules = machine.text(f"/lib/modules/{machine.kernel}/modules.builtin")
        if "/nvme-core.ko" in built_in_modules:
            warnings.append(
                "nvme_core is built in and ignores modprobe.d. "
                "Add nvme_core.multipath=N to the kernel command line."
            )
    if os.environ.get("CUFILE_ENV_PATH_JSON", _CUFILE_JSON) != _CUFILE_JSON:
        warnings.append(
            f"CUFILE_ENV_PATH_JSON names a file other than {_CUFILE_JSON}. "
            "Set both switches there too, or unset it."
        )
    return warnings

"""Plans the settings that P2PDMA needs: kernel module options and switches in cufile.json."""

import os
import re

from ntx_gds.errors import NtxError
from ntx_gds.system import jsonc, module_options
from ntx_gds.system.doctor import gpu_limits
from ntx_gds.system.doctor.facts import Gpu, version_numbers
from ntx_gds.system.module_options import OUR_PATH, Option
from ntx_gds.system.patching import dkms, files, modprobe
from ntx_gds.system.patching.gpus import Survey, loaded_driver, survey_gpus
from ntx_gds.system.patching.machine import Machine, decode, encode
from ntx_gds.system.patching.plan import Plan
from ntx_gds.system.patching.recipe import Settings
from ntx_gds.system.patching.refresh import initramfs_command
from ntx_gds.system.patching.transaction import Edit

_CUFILE_JSON = "/etc/cufile.json"
_NVME_SUBSYSTEMS = "/sys/class/nvme-subsystem"


def plan_settings(machine: Machine, settings: Settings) -> Plan:
    """Plans both edits.

    Raises NtxError if they could help no GPU, would disturb a drive, or go against a setting of the
    machine's owner.
    """
    survey = survey_gpus(machine)
    if not survey.helped and not survey.obstacles:
        raise NtxError(
            "No NVIDIA GPU is visible on the PCI bus. Run this on the host that has the GPU."
        )
    _require_driver(machine, settings)
    _require_device_ids(survey.helped)

    options = modprobe.read_options(machine)
    keys = wanted_keys(settings, survey.helped)
    problems = modprobe.malformed_keys(options) + module_options.conflicts(options, keys)
    if not survey.helped:
        problems = ["These settings cannot help any GPU here.", *survey.obstacles, *problems]
    if problems:
        raise NtxError(" ".join(problems))
    _require_single_path_drives(machine)

    edits = [_modprobe_edit(machine, options, keys), _cufile_json_edit(machine, settings)]
    return Plan(
        edits=[edit for edit in edits if edit.old != edit.new],
        initramfs=initramfs_command(machine),
        warnings=_gpu_warnings(survey) + _warnings(machine),
    )


def wanted_keys(settings: Settings, gpus: list[Gpu]) -> dict[str, int]:
    """Returns the registry keys that P2PDMA needs on these GPUs."""
    if any(gpu_limits.is_before_hopper(gpu) for gpu in gpus):
        return settings.registry | settings.registry_before_hopper
    return dict(settings.registry)


def _require_device_ids(gpus: list[Gpu]) -> None:
    for gpu in gpus:
        if gpu.device_id is None:
            raise NtxError(
                f"The PCI device ID of GPU {gpu.address} is unreadable. Run this on the host."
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


def _modprobe_edit(machine: Machine, options: list[Option], keys: dict[str, int]) -> Edit:
    if machine.exists(OUR_PATH):
        raise NtxError(
            f"{OUR_PATH} exists, but the journal has no record of it. "
            "Move it out of that folder, and rebuild the initramfs."
        )
    # Debian names the module after the DKMS package. Elsewhere it is nvidia, whatever the package.
    module_names = []
    for driver in dkms.drivers(machine):
        folders = [driver.module_folder(build) for build in driver.builds]
        if any(machine.names(folder, f"{driver.name}.ko*") for folder in folders):
            module_names.append(driver.name)
    text = modprobe.our_file(options, keys, module_names)
    return Edit(OUR_PATH, old=None, new=encode(text))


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


def _gpu_warnings(survey: Survey) -> list[str]:
    """Names the GPUs that get the settings' side effects, and may get nothing for them."""
    warnings = []
    for obstacle in survey.obstacles:
        warnings.append(f"One GPU gets only the side effects of these settings. {obstacle}")
    for gpu in survey.helped:
        if gpu_limits.is_consumer(gpu):
            warnings.append(
                f"NVIDIA withholds GPUDirect from {gpu_limits.label(gpu)}, "
                "so expect no DMA from these settings."
            )
    return warnings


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

"""Plans a source patch: a diff beside the vendor's source, and a DKMS override that names it."""

import re

from ntx_gds.errors import NtxError
from ntx_gds.system.doctor.facts import version_numbers
from ntx_gds.system.patching import c_source, diff, dkms, files, secure_boot
from ntx_gds.system.patching.dkms import Build, Driver
from ntx_gds.system.patching.machine import Machine, decode, encode
from ntx_gds.system.patching.plan import NothingToDo, Plan
from ntx_gds.system.patching.recipe import Recipe, SourcePatch, module_tag
from ntx_gds.system.patching.refresh import initramfs_command
from ntx_gds.system.patching.transaction import Edit


def plan_source(machine: Machine, recipe: Recipe, patch: SourcePatch) -> Plan | NothingToDo:
    driver = dkms.active_driver(machine)
    text = decode(files.read(machine.path(f"{driver.source}/{driver.prefix}{patch.file}")) or b"")
    if c_source.has_fix(patch, text) or _vendor_patches_it(machine, driver, patch):
        return NothingToDo(f"{driver} already has this fix.")
    affected = [build for build in driver.builds if version_numbers(build.kernel) >= patch.min_kernel]
    if not affected:
        oldest = ".".join(map(str, patch.min_kernel))
        return NothingToDo(f"Only kernel {oldest} and later need it, and {driver} is built for none of those.")
    change = _source_diff(machine, recipe, patch, driver, text)
    builds = [build for build in affected if dkms.has_headers(machine, build.kernel) or build.kernel == machine.kernel]
    for build in builds or affected:
        require_buildable(machine, driver, build)
    patch_file = _patch_file(machine, recipe, driver, change)
    return Plan(
        edits=[patch_file, _override(machine, recipe, patch, driver)],
        driver=driver,
        rebuilds=builds,
        initramfs=initramfs_command(machine),
        warnings=[f"Kernel {b.kernel} has no headers, so it stays unpatched." for b in affected if b not in builds],
        shown_as={patch_file.path: change},
    )


def require_buildable(machine: Machine, driver: Driver, build: Build) -> None:
    if not machine.has_program("dkms"):
        raise NtxError("The dkms program is missing. Install your distribution's dkms package.")
    if not dkms.has_headers(machine, build.kernel):
        raise NtxError(f"The headers of kernel {build.kernel} are missing. Install them, so that DKMS can build.")
    dkms.module_files(machine, driver, build)
    secure_boot.require_enrolled_key(machine, build.kernel)


def kernel_pattern(oldest: tuple[int, int]) -> str:
    """A POSIX expression for this release and later ones. DKMS re-quotes it, so it has no backslash."""
    major, (tens, units) = oldest[0], divmod(oldest[1], 10)
    minors = f"{tens or ''}[{units}-9]|[{tens + 1}-9][0-9]"
    return f"^({major}[.]({minors})|[{major + 1}-9][.]|[1-9][0-9]+[.])"


def _source_diff(machine: Machine, recipe: Recipe, patch: SourcePatch, driver: Driver, text: str) -> str:
    branch = version_numbers(driver.version)[0]
    if not patch.branches[0] <= branch <= patch.branches[1]:
        raise NtxError(
            f"{recipe.name} knows the source of drivers {patch.branches[0]} to {patch.branches[1]}, "
            f"and this is {driver}. Upgrade to a driver that has the fix."
        )
    if not dkms.is_open(machine, driver):
        raise NtxError(f"{driver} is the proprietary driver, and {recipe.name} needs the open modules. Install those.")
    file = driver.prefix + patch.file
    new = c_source.patched(patch, text, module_tag(recipe.name))
    if new is None:
        raise NtxError(
            f"{driver.source}/{file} is unknown source: {recipe.name} does not recognise {patch.function} there. "
            "Reinstall the driver's package if the file was edited, or upgrade to a driver that has the fix."
        )
    return diff.unified(text, new, f"a/{file}", f"b/{file}")


def _vendor_patches_it(machine: Machine, driver: Driver, patch: SourcePatch) -> bool:
    """Some distributions leave the source as it is and list their fixes in dkms.conf."""
    listed = re.findall(r"^\s*PATCH\[.*?\]=[\"']?([^\"'\s]+)", machine.text(f"{driver.source}/dkms.conf"), re.MULTILINE)
    for name in listed:
        for part in re.split(r"^\+\+\+ ", machine.text(f"{driver.source}/patches/{name}"), flags=re.MULTILINE):
            added = "\n".join(re.findall(r"^\+(.*)", part, re.MULTILINE))
            if patch.file in part.partition("\n")[0] and c_source.has_fix(patch, added):
                return True
    return False


def _patch_file(machine: Machine, recipe: Recipe, driver: Driver, change: str) -> Edit:
    path = f"{driver.source}/patches/ntx-gds-{recipe.name}.patch"
    if machine.exists(path):
        raise NtxError(f"{path} exists, but the journal has no record of it. Remove it, and its lines in /etc/dkms.")
    return Edit(path, None, encode(change))


def _override(machine: Machine, recipe: Recipe, patch: SourcePatch, driver: Driver) -> Edit:
    old = files.read(machine.path(driver.override))
    lines = (
        f"# Added by `ntx-gds patch apply {recipe.name}`.\n"
        f'PATCH_MATCH[${{#PATCH[@]}}]="{kernel_pattern(patch.min_kernel)}"\n'
        f'PATCH[${{#PATCH[@]}}]="ntx-gds-{recipe.name}.patch"\n'
    )
    return Edit(driver.override, old, (old + b"\n" if old else b"") + encode(lines))

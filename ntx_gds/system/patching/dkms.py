"""What DKMS holds of NVIDIA's driver, and builds of it that leave the installed modules alone."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from ntx_gds.errors import NtxError
from ntx_gds.system.patching import files
from ntx_gds.system.patching.journal import LOG
from ntx_gds.system.patching.machine import Machine, encode

# DKMS hands these names to a shell unquoted.
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+~-]*")
# NVIDIA's own packages ship the whole repository; distributions ship one of these folders as the top.
_SOURCE_PREFIXES = ("", "kernel-open/", "kernel/")


@dataclass(frozen=True)
class Build:
    kernel: str
    arch: str
    installed: bool


@dataclass(frozen=True)
class Driver:
    name: str
    version: str
    tree: str
    source: str
    prefix: str
    builds: tuple[Build, ...]

    def __str__(self) -> str:
        return f"{self.name}/{self.version}"

    @property
    def override(self) -> str:
        return f"/etc/dkms/{self.name}-{self.version}.conf"

    def module_folder(self, build: Build, tree: str | None = None) -> str:
        return f"{tree or self.tree}/{self}/{build.kernel}/{build.arch}/module"


def setting(machine: Machine, name: str, kernel: str = "") -> str | None:
    """A variable from framework.conf. The file is read, never run."""
    extra = [f"/etc/dkms/framework.conf.d/{file}" for file in machine.names("/etc/dkms/framework.conf.d", "*.conf")]
    for path in reversed(["/etc/dkms/framework.conf", *extra]):
        if found := re.findall(rf"^[ \t]*(?:export[ \t]+)?{name}=(.*)", machine.text(path), re.MULTILINE):
            try:
                words = shlex.split(re.sub(r"\$kernelver\b|\$\{kernelver\}", lambda _: kernel, found[-1]), True)
            except ValueError:
                words = None
            if words is None or len(words) > 1 or re.search("[$`]", "".join(words)):
                raise NtxError(f"{path} sets {name} to something other than a plain path. Write the path out.")
            return words[0] if words else None
    return None


def drivers(machine: Machine) -> list[Driver]:
    tree = setting(machine, "dkms_tree") or "/var/lib/dkms"
    found = []
    for name in _plain_names(machine, tree, "nvidia*"):
        for version in _plain_names(machine, f"{tree}/{name}", "[0-9]*"):
            source = machine.resolve(f"{tree}/{name}/{version}/source")
            prefixes = [prefix for prefix in _SOURCE_PREFIXES if machine.exists(f"{source}/{prefix}nvidia/nv.c")]
            if prefixes:
                builds = _builds(machine, f"{tree}/{name}", version)
                found.append(Driver(name, version, tree, source, prefixes[0], builds))
    return found


def drivers_in_use(machine: Machine) -> set[Driver]:
    """Those installed for the running kernel; failing that, for any. An upgrade can leave old kernels the old one."""
    installed = [(driver, build.kernel) for driver in drivers(machine) for build in driver.builds if build.installed]
    running = {driver for driver, kernel in installed if kernel == machine.kernel}
    return running or {driver for driver, _ in installed}


def active_driver(machine: Machine) -> Driver:
    candidates = drivers_in_use(machine)
    if not candidates:
        raise NtxError(
            "DKMS has no NVIDIA driver installed, so there is no source to patch. "
            "Install the open driver's DKMS package, or upgrade to a driver that has the fix."
        )
    if len(candidates) > 1:
        names = " and ".join(sorted(map(str, candidates)))
        raise NtxError(f"DKMS has several NVIDIA drivers installed: {names}. Remove the ones you do not use.")
    return candidates.pop()


def is_open(machine: Machine, driver: Driver) -> bool:
    folder = f"{driver.source}/{driver.prefix}nvidia"
    return any('MODULE_LICENSE("Dual MIT/GPL")' in machine.text(f"{folder}/{c}") for c in ("nv.c", "nv-frontend.c"))


def has_headers(machine: Machine, kernel: str) -> bool:
    return machine.exists(f"/lib/modules/{kernel}/build/include")


def module_files(machine: Machine, driver: Driver, build: Build) -> dict[str, list[str]]:
    """For each module's file name, the real paths of DKMS's copy and of the installed one."""
    folder = driver.module_folder(build)
    found = {name: [machine.resolve(f"{folder}/{name}")] for name in machine.names(folder, "*.ko*")}
    if not build.installed:
        return found
    namesakes = _files_below(machine, f"{setting(machine, 'install_tree') or '/lib/modules'}/{build.kernel}", found)
    for name, copies in found.items():
        built = files.read(machine.path(copies[0]))
        same = {path for path in namesakes[name] if files.read(machine.path(path)) == built}
        if not same:
            raise NtxError(
                f"The {name} installed for kernel {build.kernel} is not the one that DKMS built: someone has edited "
                f"or removed it. Run `dkms install --force {driver} -k {build.kernel}` to put DKMS's copy back."
            )
        copies += sorted(same - set(copies))
    return found


def build_aside(machine: Machine, driver: Driver, build: Build, stage: str) -> str:
    """Builds in a DKMS tree of our own, since `dkms build --force` deletes the old build first. Returns its folder."""
    home = machine.path(f"{stage}/{driver}")
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    (home / "source").symlink_to(driver.source)
    target = ["-m", driver.name, "-v", driver.version, "-k", build.kernel, "-a", build.arch]
    if not machine.run(["dkms", "build", *target, "--dkmstree", stage], LOG):
        with machine.path(LOG).open("ab") as log:
            log.write(encode(machine.text(f"{stage}/{driver}/build/make.log")))
        raise NtxError(f"{driver} did not build for kernel {build.kernel}; {LOG} has the compiler's output.")
    return driver.module_folder(build, stage)


def field_values(machine: Machine, folder: str, field: str) -> Iterator[str]:
    """A modinfo field of each module in the folder; empty where a module lacks it."""
    for name in machine.names(folder, "*.ko*"):
        value = machine.query("modinfo", "-F", field, f"{folder}/{name}")
        if value is None:
            raise NtxError(f"modinfo cannot read {folder}/{name}. Check that kmod is installed, and run this as root.")
        yield value.strip()


def _builds(machine: Machine, home: str, version: str) -> tuple[Build, ...]:
    return tuple(
        Build(kernel, arch, machine.resolve(f"{home}/kernel-{kernel}-{arch}") == machine.resolve(folder))
        for kernel in _plain_names(machine, f"{home}/{version}", "[0-9]*")
        for arch in _plain_names(machine, f"{home}/{version}/{kernel}", "*")
        if machine.names((folder := f"{home}/{version}/{kernel}/{arch}") + "/module", "*.ko*")
        and machine.exists(f"/lib/modules/{kernel}")
    )


def _plain_names(machine: Machine, folder: str, pattern: str) -> list[str]:
    return [name for name in machine.names(folder, pattern) if _PLAIN_NAME.fullmatch(name)]


def _files_below(machine: Machine, top: str, wanted: dict[str, list[str]]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {name: set() for name in wanted}
    for folder, _, names in os.walk(machine.path(top)):
        for name in found.keys() & names:
            found[name].add(machine.resolve(f"/{os.path.relpath(folder, machine.root)}/{name}"))
    return found

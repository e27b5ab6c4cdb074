"""Module options: those already set, and a file of ours that adds to them."""

import re
from dataclasses import dataclass

from ntx_gds.errors import NtxError
from ntx_gds.system.patching import files
from ntx_gds.system.patching.machine import Machine, decode

OUR_NAME = "zz-ntx-gds-p2pdma.conf"
OUR_PATH = f"/etc/modprobe.d/{OUR_NAME}"
_KEYS = "NVreg_RegistryDwords"
# A later folder's file hides an earlier one's of the same name.
_FOLDERS = ("/lib", "/usr/lib", "/usr/local/lib", "/run", "/etc")
_WORD = re.compile(r'(?:[^\s"]|"[^"]*"?)+')


@dataclass(frozen=True)
class Option:
    path: str
    module: str
    name: str
    value: str


def foreign_options(machine: Machine) -> list[Option]:
    """In the order that modprobe passes them to the kernel, where the last value of a name wins."""
    folders = [f"{prefix}/modprobe.d" for prefix in _FOLDERS]
    paths = {name: f"{folder}/{name}" for folder in folders for name in machine.names(folder, "*.conf")}
    chosen = [paths[name] for name in sorted(paths) if name != OUR_NAME and machine.path(paths[name]).is_file()]
    return [option for path in chosen for option in options_in(machine, path)]


def options_in(machine: Machine, path: str) -> list[Option]:
    text = decode(files.read(machine.path(path)) or b"").replace("\\\n", "")
    return [
        Option(path, module.replace("-", "_"), *_assignment(word))
        for module, rest in re.findall(r"^[ \t]*options[ \t]+(\S+)[ \t]+(.*)", text, re.MULTILINE)
        for word in _WORD.findall(rest)
    ]


def registry_keys(options: list[Option]) -> dict[str, str]:
    """Every line's keys, each as `Key=value` under its lower-case name: the driver ignores case."""
    keys = {}
    for option in filter(_sets_keys, options):
        for pair in filter(None, (part.strip() for part in option.value.split(";"))):
            if not re.fullmatch(r"\w+ *= *\w+", pair, re.ASCII):
                raise NtxError(f"{option.path} has {pair!r} in {_KEYS}, which is not Key=value. Correct that line.")
            keys[pair.partition("=")[0].strip().lower()] = pair.replace(" ", "")
    return keys


def our_file(machine: Machine, wanted: dict[str, str], renamed: list[str]) -> str:
    """`renamed` lists other names that the nvidia module is installed under, as on Debian."""
    options = foreign_options(machine)
    _refuse_overrides(machine, options)
    keys = registry_keys(options) | {key.lower(): f"{key}={value}" for key, value in wanted.items()}
    modules = {"nvidia", *(name.replace("-", "_") for name in renamed), *(o.module for o in options if _sets_keys(o))}
    lines = [
        "# Written by `ntx-gds patch apply p2pdma-config`.",
        f"# Only the last {_KEYS} counts, so this one repeats the keys that other files set.",
        *(f'options {module} {_KEYS}="{";".join(keys.values())};"' for module in sorted(modules)),
        "options nvme_core multipath=N",
    ]
    return "\n".join(lines) + "\n"


def _refuse_overrides(machine: Machine, options: list[Option]) -> None:
    for option in options:
        if option.path.rpartition("/")[2] > OUR_NAME and (_sets_keys(option) or _enables_multipath(option)):
            raise NtxError(f"{option.path} sets {option.name} and would override {OUR_PATH}. Rename it to sort first.")
    for word in _WORD.findall(machine.text("/proc/cmdline")):
        name, value = _assignment(word)
        module, _, name = name.partition(".")
        option = Option("/proc/cmdline", module, name, value)
        if _sets_keys(option) or _enables_multipath(option):
            raise NtxError(
                f"The kernel command line sets {module}.{name}, which overrides modprobe.d. "
                "Move it from the boot loader to a file in /etc/modprobe.d, reboot, and try again."
            )


def _assignment(word: str) -> tuple[str, str]:
    name, _, value = word.replace('"', "").partition("=")
    return name.replace("-", "_"), value


def _sets_keys(option: Option) -> bool:
    return option.name == _KEYS and re.fullmatch(r"nvidia\w*", option.module, re.ASCII) is not None


def _enables_multipath(option: Option) -> bool:
    is_off = option.value.lower().startswith(("n", "0", "f", "of"))
    return (option.module, option.name) == ("nvme_core", "multipath") and not is_off

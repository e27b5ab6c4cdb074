"""Reads the kernel module options that are set, and composes our file that adds to them."""

import re
from dataclasses import dataclass
from posixpath import basename

from ntx_gds.errors import NtxError
from ntx_gds.system.patching import files
from ntx_gds.system.patching.machine import Machine, decode

OUR_NAME = "zz-ntx-gds-p2pdma.conf"
OUR_PATH = f"/etc/modprobe.d/{OUR_NAME}"
_KEYS_OPTION = "NVreg_RegistryDwords"
# A file in a later folder hides one of the same name in an earlier folder.
_FOLDER_PREFIXES = ("/lib", "/usr/lib", "/usr/local/lib", "/run", "/etc")
_OPTIONS_LINE = re.compile(r"^[ \t]*options[ \t]+(\S+)[ \t]+(.*)", re.MULTILINE)
_WORD = re.compile(r'(?:[^\s"]|"[^"]*"?)+')  # Spaces inside double quotes do not end a word.
_FALSE_PREFIXES = ("n", "0", "f", "of")  # The kernel reads only the start of a boolean.


@dataclass(frozen=True)
class Option:
    """Holds one `name=value` that the file at `path` sets for a module."""

    path: str
    module: str
    name: str
    value: str


def foreign_options(machine: Machine) -> list[Option]:
    """Returns the options of every file but ours.

    They are in the order in which modprobe passes them to the kernel, where the last value wins.
    """
    paths_by_name = {}
    for prefix in _FOLDER_PREFIXES:
        folder = f"{prefix}/modprobe.d"
        for name in machine.names(folder, "*.conf"):
            paths_by_name[name] = f"{folder}/{name}"
    options = []
    for name, path in sorted(paths_by_name.items()):
        if name != OUR_NAME and machine.path(path).is_file():
            options += options_in(machine, path)
    return options


def options_in(machine: Machine, path: str) -> list[Option]:
    """Returns the options that one modprobe.d file sets."""
    text = decode(files.read(machine.path(path)) or b"")
    text = text.replace("\\\n", "")  # A backslash continues a line.
    options = []
    for module, assignments in _OPTIONS_LINE.findall(text):
        for word in _WORD.findall(assignments):
            name, value = _split_assignment(word)
            options.append(Option(path, module.replace("-", "_"), name, value))
    return options


def registry_keys(options: list[Option]) -> dict[str, str]:
    """Collects the driver's registry keys from all the options.

    Each is given as `Key=value` under its lower-case name, because the driver ignores case.
    """
    keys = {}
    for option in options:
        if not _sets_keys(option):
            continue
        for part in option.value.split(";"):
            pair = part.strip()
            if not pair:
                continue
            if not re.fullmatch(r"\w+ *= *\w+", pair, re.ASCII):
                raise NtxError(
                    f"{option.path} has {pair!r} in {_KEYS_OPTION}, which is not Key=value. "
                    "Correct that line."
                )
            name, _, _ = pair.partition("=")
            keys[name.strip().lower()] = pair.replace(" ", "")
    return keys


def our_file(machine: Machine, wanted_keys: dict[str, str], module_names: list[str]) -> str:
    """Returns the text of our file, which adds `wanted_keys` and turns NVMe multipath off.

    `module_names` lists other names that the nvidia module is installed under, as on Debian.
    """
    options = foreign_options(machine)
    _refuse_overrides(machine, options)
    keys = registry_keys(options)
    for name, value in wanted_keys.items():
        keys[name.lower()] = f"{name}={value}"
    joined_keys = ";".join(keys.values())

    modules = {"nvidia"}
    modules.update(name.replace("-", "_") for name in module_names)
    modules.update(option.module for option in options if _sets_keys(option))

    lines = [
        "# Written by `ntx-gds patch apply p2pdma-config`.",
        f"# Only the last {_KEYS_OPTION} counts, "
        "so this one repeats the keys that other files set.",
    ]
    for module in sorted(modules):
        lines.append(f'options {module} {_KEYS_OPTION}="{joined_keys};"')
    lines.append("options nvme_core multipath=N")
    return "\n".join(lines) + "\n"


def _refuse_overrides(machine: Machine, options: list[Option]) -> None:
    """Raises NtxError if a later file or the kernel's command line would override our file."""
    for option in options:
        if basename(option.path) > OUR_NAME and _conflicts_with_ours(option):
            raise NtxError(
                f"{option.path} sets {option.name} and would override {OUR_PATH}. "
                "Rename it to sort first."
            )
    for word in _WORD.findall(machine.text("/proc/cmdline")):
        dotted_name, value = _split_assignment(word)
        module, _, name = dotted_name.partition(".")
        if _conflicts_with_ours(Option("/proc/cmdline", module, name, value)):
            raise NtxError(
                f"The kernel command line sets {module}.{name}, which overrides modprobe.d. "
                "Move it from the boot loader to a file in /etc/modprobe.d, reboot, and try again."
            )


def _split_assignment(word: str) -> tuple[str, str]:
    name, _, value = word.replace('"', "").partition("=")
    return name.replace("-", "_"), value


def _conflicts_with_ours(option: Option) -> bool:
    return _sets_keys(option) or _enables_multipath(option)


def _sets_keys(option: Option) -> bool:
    is_nvidia = re.fullmatch(r"nvidia\w*", option.module, re.ASCII) is not None
    return is_nvidia and option.name == _KEYS_OPTION


def _enables_multipath(option: Option) -> bool:
    if option.module != "nvme_core" or option.name != "multipath":
        return False
    return not option.value.lower().startswith(_FALSE_PREFIXES)

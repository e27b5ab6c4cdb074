"""Removes what could identify a machine or a person from the few facts that are free text."""

import os
import pwd
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ntx_gds.system.probe_result import ProbeResult

_MAX_CHARACTERS = 500
_PLAIN_SETTING = re.compile(r"\d{1,12}|on|off|true|false|yes|no|auto|error|warn|info|debug|trace", re.IGNORECASE)
_PUBLIC_PATHS = {"/proc/modules", "/run/udev", "/etc/cufile.json", "/dev/nvidiactl", "/dev/nvidia-uvm"}
_QUOTED_PATH = re.compile(r"""(?<=')/[^']*(?=')|(?<=")/[^"]*(?=")""")
_PATH = re.compile(r"""(?<![\w>])/[^\s'":,;)]*[^\s'":,;).]""")
_IDENTIFIER = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{32}\b|\b\d{13,}\b|\b\d{1,3}(?:\.\d{1,3}){3}\b",
    re.IGNORECASE,
)


def setting(value: str) -> str:
    """An environment variable's value if it is a number or a switch."""
    return value if _PLAIN_SETTING.fullmatch(value) else "<set>"


def anonymous_probe(probe: ProbeResult, sample: Path) -> ProbeResult:
    routes = {name: replace(route, error=_anonymous(route.error, sample)) for name, route in probe.routes.items()}
    return replace(probe, error=_anonymous(probe.error, sample), routes=routes)


def _anonymous(text: str | None, sample: Path) -> str | None:
    if text is None:
        return None
    text = text.replace(str(sample), "<path>")
    for pattern in (_QUOTED_PATH, _PATH):
        text = pattern.sub(lambda match: match[0] if match[0] in _PUBLIC_PATHS else "<path>", text)
    for name in sorted(_own_names(), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text)
    return _IDENTIFIER.sub("<id>", text)[:_MAX_CHARACTERS]


def _own_names() -> set[str]:
    host = os.uname().nodename
    names = {host, host.partition(".")[0], *(os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER"))}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.getuid()).pw_name)
    return names - {""}

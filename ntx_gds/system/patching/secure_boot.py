"""Whether the kernel would accept a module that DKMS signs."""

import re
import ssl
from contextlib import suppress

from ntx_gds.errors import NtxError
from ntx_gds.system.patching import dkms
from ntx_gds.system.patching.machine import Machine, decode

_EFI = "/sys/firmware/efi"


def signatures_required(machine: Machine) -> bool:
    """True also when the firmware's state cannot be read."""
    if machine.text("/sys/module/module/parameters/sig_enforce").strip() == "Y" or not machine.names("/sys/firmware"):
        return True
    if not machine.exists(_EFI):
        return False
    if not machine.names(f"{_EFI}/efivars"):
        return True
    variable = f"{_EFI}/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
    # Four bytes of attributes come before the value.
    return machine.exists(variable) and (machine.peek(variable) or b"")[4:] != b"\0"


def require_enrolled_key(machine: Machine, kernel: str) -> None:
    if not signatures_required(machine):
        return
    path = _certificate_path(machine, kernel)
    certificate = _der(machine.peek(path) or b"")
    if not certificate:
        raise NtxError(
            f"Secure Boot is on, or its state is unreadable, and DKMS's signing certificate {path} is missing or "
            "unreadable. Run as root; if it is missing, create a key and enrol it with `mokutil --import`."
        )
    if not _listed(machine, certificate, r"MokListRT\d*|db") or _listed(machine, certificate, r"MokListXRT\d*|dbx"):
        raise NtxError(
            f"Secure Boot is on, or its state is unreadable, and DKMS's key is not enrolled, so the rebuilt driver "
            f"would not load. Run `mokutil --import {path}`, reboot, and confirm the key at the console."
        )


def _certificate_path(machine: Machine, kernel: str) -> str:
    if custom := dkms.setting(machine, "mok_certificate", kernel):
        return custom
    ubuntu = re.search(r"^ID(_LIKE)?=[\"']?ubuntu", machine.text("/etc/os-release"), re.MULTILINE)
    if ubuntu and not dkms.setting(machine, "mok_signing_key", kernel):
        return "/var/lib/shim-signed/mok/MOK.der"
    return "/var/lib/dkms/mok.pub"


def _der(certificate: bytes) -> bytes:
    if pem := re.search(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", decode(certificate), re.DOTALL):
        with suppress(ValueError):
            return ssl.PEM_cert_to_DER_cert(pem.group())
    return certificate


def _listed(machine: Machine, certificate: bytes, lists: str) -> bool:
    """An EFI signature list holds each certificate whole, in DER form."""
    return any(
        certificate in (machine.peek(f"{folder}/{name}") or b"")
        for folder in (f"{_EFI}/efivars", f"{_EFI}/mok-variables")
        for name in machine.names(folder)
        if re.fullmatch(lists, name.partition("-")[0])
    )

"""These functions parse, format and round byte counts."""

import re

from ntx_gds.errors import NtxError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(
    r"(?P<number>\d{1,19}(?:\.\d{0,9})?|\.\d{1,9})\s*(?:(?P<prefix>[kmgt])(?P<suffix>i?b|i)?|b)?",
    re.IGNORECASE | re.ASCII,
)
_EXPONENTS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(text: str, option: str) -> int:
    """Parses a size into bytes. `option` names the size in the error message.

    `24GiB` and `24G` are binary, `24GB` is decimal, and a bare number is bytes.
    """
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise NtxError(f"{option} {text!r} is not a size. Write it like 24GiB, 512MiB or 8GB.")
    number, prefix, suffix = match.groups(default="")
    base = 1000 if suffix.lower() == "b" else 1024
    unit_bytes: int = base ** _EXPONENTS[prefix.lower()]
    return int(float(number) * unit_bytes)


def format_size(nbytes: float) -> str:
    """Formats a size in the largest binary unit that it reaches, as in `1.5 GiB`."""
    for unit, unit_bytes in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if nbytes >= unit_bytes:
            return f"{nbytes / unit_bytes:.1f} {unit}"
    return f"{nbytes:.0f} B"


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step

"""Byte counts as people write them."""

import re

from ntx_gds.errors import NtxError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_SIZE = re.compile(
    r"(\d{1,19}(?:\.\d{0,9})?|\.\d{1,9})\s*(?:([kmgt])(i?b|i)?|b)?", re.IGNORECASE | re.ASCII
)


def parse_size(text: str, option: str) -> int:
    """`24GiB` and `24G` are binary, `24GB` is decimal, and a bare number is bytes."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise NtxError(f"{option} {text!r} is not a size. Write it like 24GiB, 512MiB or 8GB.")
    number, prefix, suffix = match.groups()
    base = 1000 if (suffix or "").lower() == "b" else 1024
    return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def format_size(nbytes: float) -> str:
    for unit, size in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step

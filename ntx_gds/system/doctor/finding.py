"""Defines the result of a check, and the results that several checks share."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "warn", "fail", "unknown", "skip"]


@dataclass(frozen=True)
class Finding:
    """Holds what one check concludes. The field names are keys of the `--json` output."""

    status: Status
    detail: str
    fix: str = ""


NO_GPU = Finding("skip", "There is no GPU to examine.")
NO_DRIVER = Finding("skip", "No NVIDIA driver is loaded.")
NO_CUDA = Finding("skip", "CUDA did not run.")

"""Where our own files are: data shipped with the package, and the user's cache."""

import os
from pathlib import Path


def shipped(name: str) -> Path:
    """The folder `kernels` or `patches`: inside an installed wheel, else at the root of the checkout."""
    package = Path(__file__).resolve().parent
    installed = package / f"_{name}"
    return installed if installed.is_dir() else package.parent / name


def cache_dir() -> Path:
    """Converted models and compiled kernels. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ntx-gds"

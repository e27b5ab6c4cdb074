"""These functions find the data that ships with the package, and the user's cache folder."""

import os
from pathlib import Path


def shipped_dir(name: str) -> Path:
    """Returns the folder `kernels` or `patches`.

    An installed wheel has it inside the package, and a checkout has it at the root.
    """
    package = Path(__file__).resolve().parent
    installed = package / f"_{name}"
    if installed.is_dir():
        return installed
    return package.parent / name


def cache_dir() -> Path:
    """Returns the folder for converted models and compiled kernels. It may not exist yet."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home) / "ntx-gds"

"""Keeps the libraries of this checkout, in ntx_gds/native/_lib, up to date."""

import fcntl
import platform
from pathlib import Path

from ntx_gds.errors import NtxError
from ntx_gds.native.library import LIBRARY_DIR, sources_digest, stale_libraries
from tools.dev.environment import ROOT, tell
from tools.native.zig import compile_libraries


def update_libraries(cache_dir: Path) -> None:
    """Builds the libraries that are missing or stale, with zig's own files in `cache_dir`.

    Several processes may call this at once: one builds, and the others wait for it. If nothing is
    stale, it writes nothing and needs no compiler.
    """
    if not stale_libraries(ROOT):
        return
    try:
        _build_stale_libraries(cache_dir)
    except OSError as error:
        raise NtxError(
            f"Cannot build the CPU kernels: {error}. "
            f"Check that you can write to {LIBRARY_DIR}, and that its disk is not full."
        ) from error


def _build_stale_libraries(cache_dir: Path) -> None:
    LIBRARY_DIR.mkdir(exist_ok=True)
    with open(LIBRARY_DIR / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # A source that is saved during a build may or may not be in it, so that build is repeated.
        while stale := stale_libraries(ROOT):
            tell(f"Building the CPU kernels: {', '.join(stale)}.")
            compile_libraries(
                stale,
                machine=platform.machine(),
                include_dir=LIBRARY_DIR / "include",
                cache_dir=cache_dir,
            )
            _remove_outdated_libraries()


def _remove_outdated_libraries() -> None:
    digest = sources_digest(ROOT)
    for path in LIBRARY_DIR.glob("*.so"):
        if digest not in path.name:
            path.unlink()

"""Unpacks Debian's dkms, kmod and kernel headers into a cache for the tests. Installs nothing."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Raise the number whenever the folder's contents must change.
_FOLDER_NAME = "dkms-packages-1"
_TOOL_PACKAGES = ("dkms", "kmod", "libkmod2")
_HEADER_DEPENDENCY = re.compile(r"Depends: (linux-(?:headers|kbuild)\S+)")


def folder() -> Path:
    """Returns the folder of the unpacked packages, which exists only once it is complete.

    It holds `usr`, laid out as on a merged-/usr system.
    """
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home) / "ntx-gds-tests" / _FOLDER_NAME


def main() -> int:
    """Fetches the packages unless they are cached. Returns the exit status."""
    if not shutil.which("apt-get"):
        print("There is no apt here, so the tests that need dkms will skip.")
        return 0
    target = folder()
    target.parent.mkdir(parents=True, exist_ok=True)
    lock_path = target.parent / f"{_FOLDER_NAME}.lock"
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not target.is_dir():
                _fetch(target)
        except subprocess.CalledProcessError as error:
            print(f"{error.stderr}Could not fetch dkms and the kernel headers.", file=sys.stderr)
            # Offline, or on a distribution without these packages, the other tests still run.
            return 1 if os.environ.get("CI") == "true" else 0
    print(f"dkms and kernel headers are in {target}")
    return 0


def _fetch(target: Path) -> None:
    """Downloads and unpacks the packages beside `target`, then renames the result into place."""
    with tempfile.TemporaryDirectory(dir=target.parent) as name:
        workdir = Path(name)
        (workdir / "lists/partial").mkdir(parents=True)
        (workdir / "cache").mkdir()
        # Use private package lists: the system's may be stale, and refreshing those needs root.
        apt_options = [
            "-o",
            f"Dir::State::lists={workdir}/lists",
            "-o",
            f"Dir::Cache={workdir}/cache",
        ]
        # The update may fail only because an unrelated source is down.
        _run(["apt-get", *apt_options, "update"], workdir, check=False)
        header_packages = _header_packages(apt_options, workdir)
        _run(["apt-get", *apt_options, "download", *_TOOL_PACKAGES, *header_packages], workdir)

        for package in workdir.glob("*.deb"):
            _run(["dpkg-deb", "-x", package.name, "tree"], workdir)
        tree = workdir / "tree"
        _merge_usr(tree)
        tree.rename(target)


def _header_packages(apt_options: list[str], workdir: Path) -> list[str]:
    """Lists the header and kbuild packages that the cloud kernel's metapackage pulls in."""
    architecture = _run(["dpkg", "--print-architecture"], workdir).strip()
    metapackage = f"linux-headers-cloud-{architecture}"
    packages = []
    unvisited = [metapackage]
    while unvisited:
        package = unvisited.pop(0)
        listing = _run(["apt-cache", *apt_options, "depends", package], workdir)
        for dependency in _HEADER_DEPENDENCY.findall(listing):
            if dependency != metapackage and dependency not in packages:
                packages.append(dependency)
                unvisited.append(dependency)
    return packages


def _merge_usr(tree: Path) -> None:
    """Moves the contents of /bin, /sbin and /lib under /usr."""
    for name in ("bin", "sbin", "lib"):
        source = tree / name
        if source.is_dir():
            shutil.copytree(source, tree / "usr" / name, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(source)


def _run(command: list[str], workdir: Path, *, check: bool = True) -> str:
    """Runs a command in the C locale, so that its output can be parsed. Returns its stdout."""
    environment = {**os.environ, "LC_ALL": "C"}
    process = subprocess.run(
        command, cwd=workdir, env=environment, check=check, capture_output=True, text=True
    )
    return process.stdout


if __name__ == "__main__":
    sys.exit(main())

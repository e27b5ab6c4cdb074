"""Unpacks Debian's dkms, kmod and kernel headers into a cache for the tests. Installs nothing."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# The number changes whenever the folder's contents must.
_NAME = "dkms-packages-1"
_TOOLS = ("dkms", "kmod", "libkmod2")


def folder() -> Path:
    """Holds `usr`, laid out as on a merged-/usr system. It exists only once it is complete."""
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ntx-gds-tests" / _NAME
    )


def main() -> int:
    if not shutil.which("apt-get"):
        print("There is no apt here, so the tests that need dkms will skip.")
        return 0
    folder().parent.mkdir(parents=True, exist_ok=True)
    with (folder().parent / f"{_NAME}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not folder().is_dir():
                _fetch()
        except subprocess.CalledProcessError as error:
            print(f"{error.stderr}Could not fetch dkms and the kernel headers.", file=sys.stderr)
            # Offline, or on a distribution without these packages, the other tests should still run.
            return 1 if os.environ.get("CI") == "true" else 0
    print(f"dkms and kernel headers are in {folder()}")
    return 0


def _fetch() -> None:
    with tempfile.TemporaryDirectory(dir=folder().parent) as name:
        work = Path(name)
        (work / "lists/partial").mkdir(parents=True)
        (work / "cache").mkdir()
        # Package lists of our own: the system's may be stale, and refreshing those needs root.
        apt = ["-o", f"Dir::State::lists={work}/lists", "-o", f"Dir::Cache={work}/cache"]
        _output(["apt-get", *apt, "update"], work, check=False)  # an unrelated source may be down
        _output(["apt-get", *apt, "download", *_TOOLS, *_header_packages(apt, work)], work)
        for package in work.glob("*.deb"):
            _output(["dpkg-deb", "-x", package.name, "tree"], work)
        _merge_usr(work / "tree")
        (work / "tree").rename(folder())


def _header_packages(apt: list[str], work: Path) -> list[str]:
    architecture = _output(["dpkg", "--print-architecture"], work).strip()
    names = [f"linux-headers-cloud-{architecture}"]
    for name in names:
        depends = _output(["apt-cache", *apt, "depends", name], work)
        names += [
            found
            for found in re.findall(r"Depends: (linux-(?:headers|kbuild)\S+)", depends)
            if found not in names
        ]
    return names[1:]


def _merge_usr(tree: Path) -> None:
    for name in ("bin", "sbin", "lib"):
        if (tree / name).is_dir():
            shutil.copytree(tree / name, tree / "usr" / name, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(tree / name)


def _output(command: list[str], work: Path, *, check: bool = True) -> str:
    environment = {**os.environ, "LC_ALL": "C"}
    return subprocess.run(
        command, cwd=work, env=environment, check=check, capture_output=True, text=True
    ).stdout


if __name__ == "__main__":
    sys.exit(main())

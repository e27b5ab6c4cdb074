"""Runs one program under a RAM cap and a time limit, and watches its VRAM."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from tools.bench.page_cache import evict

_POLL_S = 0.1
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class Outcome(NamedTuple):
    """Describes how a program ended."""

    stdout: str
    stderr: str
    seconds: float
    peak_vram_bytes: int  # This excludes what was in use before the program started.
    failure: str | None  # The text follows the word "It", as in "It ended with 1".


def vram_gauge(backend: str) -> Callable[[], int]:
    """Returns a function that reads how many bytes of VRAM all processes use on the first GPU."""
    if backend != "cuda":
        return lambda: 0

    import pynvml

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    return lambda: int(pynvml.nvmlDeviceGetMemoryInfo(gpu).used)


def watch(command: Sequence[str], timeout_s: float, used_vram: Callable[[], int]) -> Outcome:
    """Runs a command, and blocks until it ends.

    A program that runs out of time is killed with its children. What it has printed is kept.
    """
    idle_vram = used_vram()
    peak_vram = idle_vram
    started = time.monotonic()
    with (
        TemporaryFile("w+", errors="replace") as stdout,
        TemporaryFile("w+", errors="replace") as stderr,
    ):
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, process_group=0
        )
        try:
            while process.poll() is None and time.monotonic() < started + timeout_s:
                peak_vram = max(peak_vram, used_vram())
                time.sleep(_POLL_S)
        finally:
            status = process.poll()
            if status is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

        failure = None
        if status is None:
            failure = f"was stopped after {timeout_s:g} s"
        elif status != 0:
            failure = f"ended with {status}"
        stdout.seek(0)
        stderr.seek(0)
        return Outcome(
            stdout=stdout.read(),
            stderr=stderr.read(),
            seconds=time.monotonic() - started,
            peak_vram_bytes=peak_vram - idle_vram,
            failure=failure,
        )


@contextmanager
def ram_cap(nbytes: int | None, model: Path) -> Iterator[list[str]]:
    """Yields a prefix that runs a command in a cgroup with `nbytes` of RAM, which needs root.

    With None, the prefix is empty.
    """
    if nbytes is None:
        yield []
        return
    evict(model)  # Pages that are cached already would be charged to another cgroup.

    is_cgroup_v1 = (_CGROUP_ROOT / "memory").is_dir()
    if is_cgroup_v1:
        parent = _CGROUP_ROOT / "memory"
        limit_file = "memory.limit_in_bytes"
    else:
        parent = _CGROUP_ROOT
        limit_file = "memory.max"
        (parent / "cgroup.subtree_control").write_text("+memory")
    cgroup = parent / f"ntx-gds-{os.getpid()}"
    cgroup.mkdir(exist_ok=True)
    try:
        (cgroup / limit_file).write_text(str(nbytes))
        # The shell moves itself into the cgroup, and then becomes the command.
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(cgroup / "cgroup.procs")]
    finally:
        cgroup.rmdir()

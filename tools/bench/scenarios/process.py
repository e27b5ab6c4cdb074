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

_POLL_S = 0.1


class Outcome(NamedTuple):
    output: str
    errors: str
    seconds: float
    vram: int  # the most that NVML saw it take
    failure: str | None


def vram_gauge() -> Callable[[], int]:
    import pynvml

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    return lambda: int(pynvml.nvmlDeviceGetMemoryInfo(gpu).used)


def watch(command: Sequence[str], timeout_s: float, used_vram: Callable[[], int]) -> Outcome:
    """A program that runs out of time is killed with its children. What it has printed is kept."""
    idle = peak = used_vram()
    started = time.monotonic()
    with (
        TemporaryFile("w+", errors="replace") as output,
        TemporaryFile("w+", errors="replace") as errors,
    ):
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, process_group=0
        )
        try:
            while process.poll() is None and time.monotonic() < started + timeout_s:
                peak = max(peak, used_vram())
                time.sleep(_POLL_S)
        finally:
            if (status := process.poll()) is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output.seek(0)
        errors.seek(0)
        failure = (
            f"ended with {status}"
            if status
            else f"was stopped after {timeout_s:g} s"
            if status is None
            else None
        )
        return Outcome(
            output.read(), errors.read(), time.monotonic() - started, peak - idle, failure
        )


@contextmanager
def ram_cap(nbytes: int | None, model: Path) -> Iterator[list[str]]:
    """Yields a command prefix. Cached pages would be charged to someone else, so the model is evicted first."""
    if nbytes is None:
        yield []
        return
    with model.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    root, limit = Path("/sys/fs/cgroup"), "memory.max"
    if (root / "memory").is_dir():
        root, limit = root / "memory", "memory.limit_in_bytes"
    else:
        (root / "cgroup.subtree_control").write_text("+memory")
    (group := root / f"ntx-gds-{os.getpid()}").mkdir(exist_ok=True)
    try:
        (group / limit).write_text(str(nbytes))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()

"""Starts, talks to and stops the worker process that renders a chat template."""

import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from ntx_gds.chat import template_worker
from ntx_gds.chat.template_worker import CPU_LIMIT_S, decode_line, encode_line
from ntx_gds.yield_points import yield_point

_MAX_SHORT_REQUEST_BYTES = 256 << 10


class TemplateProcess:
    """Renders a template in a worker process. Threads may share it.

    Long conversations have a worker of their own, so that short ones do not wait for them.
    """

    def __init__(self, source: str) -> None:
        self._short_requests = _WorkerSlot(source)
        self._long_requests = _WorkerSlot(source)

    def render(self, variables: dict[str, Any]) -> dict[str, str]:
        """Blocks until the worker replies. The reply has one key: `text`, `refused` or `failed`."""
        request = encode_line(variables)
        is_short = len(request) <= _MAX_SHORT_REQUEST_BYTES
        slot = self._short_requests if is_short else self._long_requests
        yield_point()
        return slot.render(request)


class _WorkerSlot:
    """Lends a worker to one thread at a time.

    The worker starts at the first call, and again at the first call after it has died.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._worker: _Worker | None = None

    def render(self, request: bytes) -> dict[str, str]:
        with self._lock:
            # The worker is put back only after a whole exchange. Otherwise its reply to an
            # interrupted call would answer the next call.
            worker = self._worker
            self._worker = None
            if worker and worker.is_alive():
                reply = worker.exchange(request)
            else:
                worker = _Worker()
                reply = worker.exchange(encode_line(self._source), request)
            self._worker = worker
            return reply


class _Worker:
    """Owns a worker process, which is killed when this object is collected."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            # -P keeps the script's folder off the import path.
            [sys.executable, "-P", template_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must reach only the parent.
        )
        weakref.finalize(self, _kill, self._process)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def exchange(self, *lines: bytes) -> dict[str, str]:
        """Sends the lines, and waits for a reply or for the worker's death."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.writelines(lines)
            self._process.stdin.flush()
        line = self._process.stdout.readline()
        if line.endswith(b"\n"):
            return dict(decode_line(line))

        status = self._process.wait()
        if status == -signal.SIGPROF:
            return {"failed": f"it ran for more than {CPU_LIMIT_S} seconds"}
        return {"failed": f"the process that renders it ended with status {status}"}


def _kill(process: subprocess.Popen[bytes]) -> None:
    # Leaving the block closes the pipes and waits for the process.
    with suppress(BrokenPipeError), process:
        process.kill()

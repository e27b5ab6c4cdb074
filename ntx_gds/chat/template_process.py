"""Starts, talks to and stops the process that renders a chat template."""

import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from ntx_gds.chat import template_worker
from ntx_gds.chat.template_worker import CPU_LIMIT_S, parse, send


class TemplateProcess:
    """Starts at the first call, and again after a death. Threads may share one."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._worker: _Worker | None = None

    def render(self, variables: dict[str, Any]) -> dict[str, str]:
        """Blocks for the worker's reply: one of `text`, `refused` and `failed`."""
        with self._lock:
            # A worker is put back only after a whole exchange, so an interrupted one cannot answer the next call.
            worker, self._worker = self._worker, None
            if worker and worker.is_alive():
                reply = worker.ask(variables)
            else:
                worker = _Worker()
                reply = worker.ask(self._source, variables)
            self._worker = worker
            return reply


class _Worker:
    def __init__(self) -> None:
        # -P keeps the script's folder off the import path. Its own session keeps Ctrl-C for the parent.
        self._process = subprocess.Popen(
            [sys.executable, "-P", template_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        weakref.finalize(self, _stop, self._process)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, *values: Any) -> dict[str, str]:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            for value in values:
                send(self._process.stdin, value)
        line = self._process.stdout.readline()
        if line.endswith(b"\n"):
            return dict(parse(line))
        if (status := self._process.wait()) == -signal.SIGPROF:
            return {"failed": f"it ran for more than {CPU_LIMIT_S} seconds"}
        return {"failed": f"the process that renders it ended with status {status}"}


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()

"""This module accepts connections, and closes those that ask for nothing.

Uvicorn has no deadline for a request's headers, and asyncio accepts connections until the process
has no file descriptor left. So the server accepts them itself, and hands each to uvicorn.
"""

import asyncio
import errno
import resource
import socket
import time
from typing import cast

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from ntx_gds.report import Reporter
from ntx_gds.server import limits

_SHORTAGE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
# A client has this long to send its request before its connection may make way for another.
_GRACE_S = 0.25
_RETRY_S = 0.05
_STATE_KEY = "connection"


class _Connection(H11Protocol):
    """Adds a deadline for headers to uvicorn's protocol. No deadline runs during a request.

    That of the first request runs from the connection's start. That of a later one runs from its
    first byte, and until then uvicorn's keep-alive timeout applies.

    `idle_since` is shared by all connections. It lists those without a request, oldest first.
    """

    def __init__(
        self, config: uvicorn.Config, state: ServerState, idle_since: dict["_Connection", float]
    ) -> None:
        super().__init__(config=config, server_state=state, app_state={_STATE_KEY: self})
        self._idle_since = idle_since
        self._num_requests = 0  # A pipelined request can begin before the last one has ended.
        self._header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, transport))
        self._idle_since[self] = time.monotonic()
        self._start_header_timer()

    def data_received(self, data: bytes) -> None:
        if self._num_requests == 0 and self._header_timer is None:
            self._start_header_timer()
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def begin_request(self) -> None:
        self._num_requests += 1
        self._stop_waiting()

    def end_request(self) -> None:
        self._num_requests -= 1
        if self._num_requests == 0 and not self.transport.is_closing():
            self._idle_since[self] = time.monotonic()

    def _start_header_timer(self) -> None:
        loop = asyncio.get_running_loop()
        self._header_timer = loop.call_later(limits.HEADERS_S, self._on_header_deadline)

    def _on_header_deadline(self) -> None:
        """Lets the loop first read what arrived while the process stood still, as after Ctrl-Z."""
        loop = asyncio.get_running_loop()
        self._header_timer = loop.call_later(_GRACE_S, self.transport.close)

    def _stop_waiting(self) -> None:
        self._idle_since.pop(self, None)
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None


def track_requests(app: ASGIApp) -> ASGIApp:
    """Wraps the app, so that each connection knows when it has a request."""

    async def tracked_app(scope: Scope, receive: Receive, send: Send) -> None:
        connection: _Connection = scope["state"][_STATE_KEY]
        connection.begin_request()
        try:
            await app(scope, receive, send)
        finally:
            connection.end_request()

    return tracked_app


class Acceptor:
    """Accepts connections for an app that `track_requests` has wrapped.

    Connections get half of the process's file descriptors, so that the engine can still open files
    and start processes. Beyond that, the connection that has been idle longest is closed. If none
    is idle, further clients wait in the kernel's queue.
    """

    def __init__(self, config: uvicorn.Config, state: ServerState, reporter: Reporter) -> None:
        self._config = config
        self._state = state
        self._reporter = reporter
        self._idle_since: dict[_Connection, float] = {}
        self._has_warned = False

    async def run(self, listener: socket.socket) -> None:
        """Accepts connections until it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            await _wait_until_readable(listener)
            try:
                client, _ = listener.accept()
                await loop.connect_accepted_socket(self._make_connection, client)
            except OSError as error:  # Any other than a shortage concerns only that one client.
                if error.errno in _SHORTAGE_ERRNOS:
                    await self._make_room()
            while len(self._state.connections) > _descriptor_limit() // 2:
                await self._make_room()

    def _make_connection(self) -> _Connection:
        return _Connection(self._config, self._state, self._idle_since)

    async def _make_room(self) -> None:
        """Closes an idle connection, or else waits a moment for one to end."""
        self._warn_once()
        connection = self._longest_idle()
        if connection is None:
            await asyncio.sleep(_RETRY_S)
            return
        connection.transport.close()
        await asyncio.sleep(0)  # The transport closes its socket in the loop's next turn.

    def _longest_idle(self) -> _Connection | None:
        latest_start = time.monotonic() - _GRACE_S
        for connection, idle_since in self._idle_since.items():
            if idle_since > latest_start:
                break
            is_still_sending = connection.transport.get_write_buffer_size() > 0
            if not is_still_sending:
                return connection
        return None

    def _warn_once(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        self._reporter.warn(
            f"{len(self._state.connections)} connections are open, and the limit of "
            f"{_descriptor_limit()} open files allows no more. Idle ones are closed to make room. "
            "To hold more, raise ulimit -n."
        )


def _descriptor_limit() -> int:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft_limit


async def _wait_until_readable(listener: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(listener, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(listener)

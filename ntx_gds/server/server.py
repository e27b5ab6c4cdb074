"""This module runs the server: it opens the port, loads the model, and drains on a signal."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import NoReturn

import uvicorn
from starlette.types import ASGIApp

from ntx_gds.errors import NtxError
from ntx_gds.server import limits
from ntx_gds.server.access import AccessGuard
from ntx_gds.server.app import make_app
from ntx_gds.server.connections import Acceptor, track_requests
from ntx_gds.server.cors import ANY_ORIGIN, with_cors
from ntx_gds.server.service import Service

# The engine gives up the GIL at every launch and read. With Python's default, it would then wait
# 5 ms each time for a thread that is tokenizing.
_GIL_SWITCH_INTERVAL_S = 0.0005
# This is longer than clients keep an idle connection, so that none sends on one as it closes.
_IDLE_CONNECTION_S = 75
_BACKLOG = 2048  # The kernel queues this many connections that are not yet accepted.
_SIGNAL_EXIT_BASE = 128  # Shells report a death by signal as this plus the signal's number.
_STDERR_FD = 2
_SHOW_CURSOR = b"\x1b[?25h"


def serve(
    service: Service, host: str, port: int, key: str | None, cors_origins: Sequence[str]
) -> None:
    """Blocks until a signal has drained the server. Raises the engine's error, if it had one."""
    with _listen(host, port) as listener:
        bound_ip, bound_port = listener.getsockname()[:2]
        on_loopback = ipaddress.ip_address(bound_ip).is_loopback
        if key is None and not on_loopback:
            service.reporter.warn(
                f"Anyone who can reach {bound_ip} port {bound_port} can use this model. "
                "Set --api-key."
            )
        if key is None and ANY_ORIGIN in cors_origins:
            service.reporter.warn(
                "Any page that is open in a browser can use this model. "
                "Set --api-key, or name the origins."
            )
        url_host = f"[{bound_ip}]" if ":" in bound_ip else bound_ip
        guard = AccessGuard(key, host, on_loopback=on_loopback)
        app = with_cors(make_app(service, guard), cors_origins)
        server = _Server(service, app, listener, address=f"http://{url_host}:{bound_port}")

        sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
        # Uvicorn's own handlers last only until the connections have closed.
        signal.signal(signal.SIGINT, server.handle_exit)
        signal.signal(signal.SIGTERM, server.handle_exit)
        server.run()

    if service.status == "loading":  # Nothing can interrupt a load, and there is nothing to save.
        _exit_now(0)
    service.close()


class _Server(uvicorn.Server):
    """Starts the service with uvicorn. A first signal drains it, and a second exits at once."""

    def __init__(
        self, service: Service, app: ASGIApp, listener: socket.socket, address: str
    ) -> None:
        self._service = service
        self._listener = listener
        self._address = address
        config = uvicorn.Config(
            track_requests(app),
            loop="asyncio",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=_IDLE_CONNECTION_S,
        )
        super().__init__(config)
        logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.start(self._address, give_up=self._begin_shutdown)
        await super().startup(sockets=[])  # Uvicorn itself listens on nothing.
        acceptor = Acceptor(self.config, self.server_state, self._service.reporter)
        self._accepting = asyncio.create_task(acceptor.run(self._listener))
        self._accepting.add_done_callback(lambda task: self._begin_shutdown())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        with suppress(asyncio.CancelledError):
            await self._accepting
        self._listener.close()
        if self._service.status != "failed":
            self._service.reporter.note(
                "Stopping once the open requests have ended. Signal again to stop at once."
            )
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            _exit_now(_SIGNAL_EXIT_BASE + sig)
        self._begin_shutdown()

    def _begin_shutdown(self) -> None:
        self.should_exit = True


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops uvicorn's complaint about an unfinished response.

    A response is left unfinished on purpose when it fails after its status was sent.
    """
    return "without completing" not in str(record.msg)


def _exit_now(status: int) -> NoReturn:
    if os.isatty(_STDERR_FD):
        os.write(_STDERR_FD, _SHOW_CURSOR + b"\n")  # A progress bar may have hidden the cursor.
    os._exit(status)


def _listen(host: str, port: int) -> socket.socket:
    """Opens the listening socket. A name with both kinds of address gets IPv4."""
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, socket_type, protocol, _, address = min(candidates)
        descriptor = socket.create_server(address, family=family, backlog=_BACKLOG).detach()
        # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
        listener = socket.socket(family, socket_type, protocol, descriptor)
    except (OSError, UnicodeError) as error:
        description = str(getattr(error, "strerror", error))
        cause = description.partition(" (while")[0]
        raise NtxError(
            f"cannot listen on {host!r:.100} port {port}: {cause}. Change --host or --port."
        ) from None
    # Connections inherit this. The kernel drops one whose peer has vanished or stopped reading.
    stall_ms = int(limits.STALL_S * 1000)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall_ms)
    return listener

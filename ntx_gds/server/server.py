"""The server's life: the port opens, the model loads, and a signal drains it."""

import ipaddress
import logging
import os
import signal
import socket
import sys
from types import FrameType
from typing import NoReturn

import uvicorn

from ntx_gds.errors import NtxError
from ntx_gds.server import limits
from ntx_gds.server.access import Access
from ntx_gds.server.app import make_app
from ntx_gds.server.service import Service

# The engine gives up the GIL at every launch and read, and would wait 5 ms each time for a thread that is tokenizing.
_SWITCH_INTERVAL_S = 0.0005
_IDLE_CONNECTION_S = (
    75  # longer than clients keep one, so that none sends on a connection as it closes
)


def serve(service: Service, host: str, port: int, key: str | None) -> None:
    """Blocks until a signal has drained the server. Raises what stopped the engine, if anything did."""
    with _listen(host, port) as listener:
        bound, port = listener.getsockname()[:2]
        on_loopback = ipaddress.ip_address(bound).is_loopback
        if key is None and not on_loopback:
            service.reporter.warn(
                f"Anyone who can reach {bound} port {port} can use this model. Set --api-key."
            )
        address = f"http://[{bound}]:{port}" if ":" in bound else f"http://{bound}:{port}"
        server = _Server(service, Access(key, host, on_loopback), address)
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        for number in (
            signal.SIGINT,
            signal.SIGTERM,
        ):  # uvicorn's own last only until the connections have closed
            signal.signal(number, server.handle_exit)
        server.run([listener])
    if service.status == "loading":  # nothing can interrupt a load, and there is nothing to save
        _exit_now(0)
    service.close()


class _Server(uvicorn.Server):
    def __init__(self, service: Service, access: Access, address: str) -> None:
        self._service, self._address = service, address
        app = make_app(service, access)
        super().__init__(
            uvicorn.Config(
                app,
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="error",
                access_log=False,
                timeout_keep_alive=_IDLE_CONNECTION_S,
            )
        )
        # That is how a reply says that it failed after its status was sent.
        logging.getLogger("uvicorn.error").addFilter(
            lambda record: "without completing" not in str(record.msg)
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.start(self._address, self._stop)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._service.status != "failed":
            self._service.reporter.note(
                "Stopping once the open requests have ended. Signal again to stop at once."
            )
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            _exit_now(128 + sig)
        self._stop()

    def _stop(self) -> None:
        self.should_exit = True


def _exit_now(status: int) -> NoReturn:
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")  # a progress bar may have hidden the cursor
    os._exit(status)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        )
        # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
        listener = socket.socket(
            family, kind, protocol, socket.create_server(address, family=family).detach()
        )
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise NtxError(
            f"cannot listen on {host!r:.100} port {port}: {cause}. Change --host or --port."
        ) from None
    # Connections inherit this: the kernel drops one whose peer has vanished, or has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(limits.STALL_S * 1000))
    return listener

"""Writes a completion to its client, and keeps the connection from falling silent meanwhile."""

import asyncio

from fastapi import Response
from starlette.types import Send

from ntx_gds.protocol.errors import RequestError
from ntx_gds.server import limits
from ntx_gds.server.request_handle import RequestHandle, encode_event, encode_json

_SLICE_BYTES = 64 << 10  # the transport takes any amount, and pushes back only at the next write
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "5"}}


def error_response(error: RequestError) -> Response:
    return Response(
        encode_json(error.body()),
        error.status,
        _ERROR_HEADERS.get(error.status),
        "application/json",
    )


class Reply:
    """A stream's headers go at once. A whole answer's wait a while, so that a failure can still set the status.

    After that it is kept alive with newlines, which JSON allows before a value.
    """

    def __init__(self, send: Send) -> None:
        self._send, self._started, self._stream = send, False, False

    async def relay(self, handle: RequestHandle) -> None:
        self._stream = handle.exchange.stream
        if self._stream:
            await self._write(b"")
        while True:
            try:
                async with asyncio.timeout(
                    limits.KEEP_ALIVE_S if self._started else limits.HOLD_STATUS_S
                ):
                    data, last, error = await handle.deliveries.get()
            except TimeoutError:
                await self._write(b": keep-alive\n\n" if self._stream else b"\n")
                continue
            if error:
                raise error
            await self._write(data, last=last)
            handle.sent_bytes += len(data)
            if last:
                return

    async def fail(self, error: RequestError) -> None:
        if not self._started:
            response = error_response(error)
            await self._start(response.status_code, response.raw_headers)
            await self._write(bytes(response.body), last=True)
        elif self._stream:
            await self._write(encode_event(error.body()), last=True)
        else:  # the body is left unfinished, or clients would take it for an answer
            await self._write(encode_json(error.body()))

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        if not self._started:
            kind = b"text/event-stream; charset=utf-8" if self._stream else b"application/json"
            unbuffered = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
            length = [(b"content-length", b"%d" % len(data))]
            await self._start(200, [(b"content-type", kind), *(length if last else unbuffered)])
        for start in range(0, len(data), _SLICE_BYTES):
            more = not last or start + _SLICE_BYTES < len(data)
            await self._send(
                {
                    "type": "http.response.body",
                    "body": data[start : start + _SLICE_BYTES],
                    "more_body": more,
                }
            )

"""This module writes a completion to its client, and keeps the connection alive meanwhile."""

import asyncio

from starlette.responses import Response
from starlette.types import Send

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.formatting.sse import encode_json
from ntx_gds.protocol.responder import error_body
from ntx_gds.protocol.response import ResponseBuilder
from ntx_gds.server import limits
from ntx_gds.server.request_handle import RequestHandle

# The transport takes any amount at once, and applies backpressure only at the next write.
_MAX_WRITE_BYTES = 64 << 10
_JSON_KEEP_ALIVE = b"\n"  # JSON allows whitespace before a value.
_NO_BUFFERING_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "5"},
}


def error_response(url: str, error: RequestError) -> Response:
    """Returns the whole HTTP response for an error, in the shape of the API that `url` is in."""
    return Response(
        encode_json(error_body(url, error)),
        status_code=error.status,
        headers=_ERROR_HEADERS.get(error.status),
        media_type="application/json",
    )


class ResponseWriter:
    """Sends one response through ASGI.

    An SSE stream's headers go at once. Those of a whole response wait for up to `HOLD_STATUS_S`,
    so that a failure can still set the status. After the headers, keep-alives fill any silence.
    """

    def __init__(self, url: str, send: Send) -> None:
        self._url = url
        self._send = send
        self._headers_sent = False
        self._stream: ResponseBuilder | None = None  # This is set once a stream has begun.

    async def send_output(self, handle: RequestHandle) -> None:
        """Sends a request's output chunks until the last. Raises the error that any carries."""
        if handle.builder.stream:
            self._stream = handle.builder
            await self._write(b"")  # This sends only the headers.
        while True:
            timeout_s = limits.KEEP_ALIVE_S if self._headers_sent else limits.HOLD_STATUS_S
            try:
                async with asyncio.timeout(timeout_s):
                    chunk = await handle.output_queue.get()
            except TimeoutError:
                await self._write(handle.keep_alive() if self._stream else _JSON_KEEP_ALIVE)
                continue
            if chunk.error:
                raise chunk.error
            await self._write(chunk.data, last=chunk.last)
            handle.sent_bytes += len(chunk.data)
            if chunk.last:
                return

    async def send_ready(self, builder: ResponseBuilder) -> None:
        """Sends a response that has no generations."""
        await self._write(encode_json(builder.whole_response()), last=True)

    async def send_error(self, error: RequestError) -> None:
        """Reports an error in whichever way is still open."""
        if not self._headers_sent:
            response = error_response(self._url, error)
            await self._send_headers(response.status_code, response.raw_headers)
            await self._write(bytes(response.body), last=True)
        elif self._stream:
            await self._write(self._stream.encode_error(error), last=True)
        else:
            # The status was 200. The body stays unfinished, or clients would take it for an answer.
            await self._write(encode_json(error_body(self._url, error)), last=False)

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        """Sends a piece of the body, after the headers of a success if none have gone yet."""
        if not self._headers_sent:
            content_length = len(data) if last else None
            await self._send_headers(200, self._success_headers(content_length))
        for start in range(0, len(data), _MAX_WRITE_BYTES):
            end = start + _MAX_WRITE_BYTES
            more_body = not last or end < len(data)
            await self._send(
                {"type": "http.response.body", "body": data[start:end], "more_body": more_body}
            )

    def _success_headers(self, content_length: int | None) -> list[tuple[bytes, bytes]]:
        if self._stream:
            headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
        else:
            headers = [(b"content-type", b"application/json")]
        if content_length is None:
            headers += _NO_BUFFERING_HEADERS
        else:
            headers.append((b"content-length", b"%d" % content_length))
        return headers

    async def _send_headers(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._headers_sent = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

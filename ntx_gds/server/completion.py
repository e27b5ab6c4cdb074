"""This module serves one request to a POST route, from its body to its log line."""

import asyncio
import time

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.response import ResponseBuilder
from ntx_gds.server import limits
from ntx_gds.server.dispatcher import as_request_error
from ntx_gds.server.metrics import Metrics
from ntx_gds.server.response_writer import ResponseWriter
from ntx_gds.server.service import Service
from ntx_gds.sizes import MIB, round_up

_CLIENT_CLOSED_STATUS = 499  # This is nginx's number. It appears only in the log and the metrics.
_MAX_LOGGED_ERROR_CHARS = 500


class CompletionResponse(Response):
    """Reads a request's body, runs the request and sends the answer. A disconnect cancels it.

    It speaks ASGI itself, because Starlette's responses notice a disconnect only while they stream,
    if at all.
    """

    def __init__(self, url: str, service: Service, metrics: Metrics) -> None:
        super().__init__()
        self._url = url
        self._service = service
        self._metrics = metrics
        # This outcome stands unless the request is answered or fails.
        self._status = _CLIENT_CLOSED_STATUS
        self._log_detail = "the client left"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = ResponseWriter(self._url, send)
        started_at = time.monotonic()
        self._metrics.open_requests += 1
        try:
            self._check_queue_limit()
            body = await _read_body(Headers(scope=scope), receive, self._service)
            if body is not None:
                await self._respond_while_connected(body, writer, receive)
        except Exception as error:
            request_error = as_request_error(error)
            self._record_failure(request_error)
            await writer.send_error(request_error)
        finally:
            self._metrics.open_requests -= 1

        self._metrics.requests.labels(self._status).inc()
        elapsed_s = time.monotonic() - started_at
        log_line = f"{self._url} {self._status} in {elapsed_s:.1f} s: {self._log_detail}"
        self._service.reporter.note(log_line)

    def _check_queue_limit(self) -> None:
        max_requests = self._service.workload.max_seqs + limits.MAX_QUEUED
        if self._metrics.open_requests > max_requests:
            raise RequestError(
                f"The server already has {max_requests} requests, which is its limit. "
                "Try again later.",
                status=429,
                code="queue_full",
            )

    async def _respond_while_connected(
        self, body: bytes, writer: ResponseWriter, receive: Receive
    ) -> None:
        respond = asyncio.create_task(self._respond(body, writer))
        disconnect = asyncio.ensure_future(receive())  # After the body, nothing else can come.
        try:
            await asyncio.wait([respond, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            respond.cancel()
        await asyncio.wait([respond])  # A cancelled task must still withdraw its generations.
        if not respond.cancelled():
            respond.result()  # This raises the task's error, if it had one.

    async def _respond(self, body: bytes, writer: ResponseWriter) -> None:
        builder = await self._service.accept(self._url, body)
        if builder.generations:
            with self._service.running(builder) as handle:
                await writer.send_output(handle)
        else:
            await writer.send_ready(builder)
        self._record_success(builder)

    def _record_success(self, builder: ResponseBuilder) -> None:
        generations = builder.generations
        num_prompt = sum(generation.prompt_tokens for generation in generations)
        num_cached = sum(generation.cached_tokens for generation in generations)
        num_generated = sum(len(generation.output_ids) for generation in generations)
        num_new = num_prompt - num_cached
        self._metrics.prompt_tokens.labels("new").inc(num_new)
        self._metrics.prompt_tokens.labels("cached").inc(num_cached)
        self._status = 200
        self._log_detail = f"prompt {num_new} new, {num_cached} cached; answer {num_generated}"

    def _record_failure(self, error: RequestError) -> None:
        single_line = " ".join(str(error).split())
        self._status = error.status
        self._log_detail = single_line[:_MAX_LOGGED_ERROR_CHARS]


async def _read_body(headers: Headers, receive: Receive, service: Service) -> bytes | None:
    """Waits for the whole body. Returns None if the client disconnects first."""
    await _check_body_size(int(headers.get("content-length", 0)), service)
    loop = asyncio.get_running_loop()
    body = bytearray()
    bytes_due = 0
    while True:
        if len(body) >= bytes_due:
            bytes_due = len(body) + limits.MIN_BODY_PROGRESS_BYTES
            deadline = loop.time() + limits.STALL_S
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            raise RequestError(
                f"The body stalled for {limits.STALL_S:.0f} s. Send it again.", status=408
            ) from None
        if message["type"] == "http.disconnect":
            return None
        body += message.get("body", b"")
        await _check_body_size(len(body), service)
        if not message.get("more_body"):
            return bytes(body)


async def _check_body_size(num_bytes: int, service: Service) -> None:
    """Refuses a body that is too large. Only a large one waits until the context is known."""
    if num_bytes <= limits.MAX_BODY_BYTES:
        return
    responder = await service.responder()
    context_bytes = limits.BODY_BYTES_PER_TOKEN * responder.model.limit.context
    max_bytes = max(limits.MAX_BODY_BYTES, round_up(context_bytes, MIB))
    if num_bytes > max_bytes:
        message = f"The body is over the limit of {max_bytes // MIB} MiB. Shorten it."
        raise RequestError(message, status=413)

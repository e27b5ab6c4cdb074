"""One completion request, from its body to its line in the log."""

import asyncio
import time

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.response import ResponseBuilder
from ntx_gds.server import limits
from ntx_gds.server.dispatcher import as_request_error
from ntx_gds.server.metrics import Metrics
from ntx_gds.server.reply import Reply
from ntx_gds.server.service import Service

_DISCONNECTED = 499  # nginx's number for it


class Completion(Response):
    """It speaks ASGI itself: Starlette's responses notice a disconnect only while they stream, if then."""

    def __init__(self, url: str, service: Service, metrics: Metrics) -> None:
        super().__init__()
        self._url, self._service, self._metrics = url, service, metrics
        self._status, self._detail = _DISCONNECTED, "the client left"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, started = Reply(send), time.monotonic()
        self._metrics.open_requests += 1
        try:
            self._check_queue()
            if (body := await _read_body(Headers(scope=scope), receive)) is not None:
                await self._answer_while_connected(body, reply, receive)
        except Exception as error:
            refusal = as_request_error(error)
            self._status, self._detail = refusal.status, " ".join(str(refusal).split())[:300]
            await reply.fail(refusal)
        finally:
            self._metrics.open_requests -= 1
        self._metrics.requests.labels(self._status).inc()
        self._service.reporter.note(
            f"{self._url} {self._status} in {time.monotonic() - started:.1f} s: {self._detail}"
        )

    def _check_queue(self) -> None:
        if self._metrics.open_requests > (
            most := self._service.workload.max_seqs + limits.MAX_QUEUED
        ):
            message = (
                f"The server already has {most} requests, which is its limit. Try again later."
            )
            raise RequestError(message, status=429, code="queue_full")

    async def _answer_while_connected(self, body: bytes, reply: Reply, receive: Receive) -> None:
        answering = asyncio.create_task(self._answer(body, reply))
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()

    async def _answer(self, body: bytes, reply: Reply) -> None:
        exchange = await self._service.accept(self._url, body)
        with self._service.running(exchange) as handle:
            await reply.relay(handle)
        self._count(exchange)

    def _count(self, exchange: ResponseBuilder) -> None:
        cached = sum(each.cached_tokens for each in exchange.generations)
        new = sum(each.prompt_tokens for each in exchange.generations) - cached
        generated = sum(len(each.output_ids) for each in exchange.generations)
        self._metrics.prompt_tokens.labels("new").inc(new)
        self._metrics.prompt_tokens.labels("cached").inc(cached)
        self._status, self._detail = 200, f"prompt {new} new, {cached} cached; answer {generated}"


async def _read_body(headers: Headers, receive: Receive) -> bytes | None:
    """None if the client leaves first."""
    body, declared = bytearray(), int(headers.get("content-length", 0))
    while max(declared, len(body)) <= limits.MAX_BODY_BYTES:
        try:
            message = await asyncio.wait_for(receive(), limits.STALL_S)
        except TimeoutError:
            raise RequestError(
                f"The body stalled for {limits.STALL_S:.0f} s. Send it again.", status=408
            ) from None
        if message["type"] == "http.disconnect":
            return None
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= limits.MAX_BODY_BYTES:
            return bytes(body)
    raise RequestError(
        f"The body is over the limit of {limits.MAX_BODY_BYTES >> 20} MiB. Shorten it.", status=413
    )

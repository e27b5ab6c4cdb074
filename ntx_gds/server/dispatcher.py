"""The engine thread's loop: takes requests between passes, and hands back what the passes made."""

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Literal

from ntx_gds.errors import NtxError
from ntx_gds.protocol.errors import RequestError
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.server import limits
from ntx_gds.server.request_handle import OutputChunk, RequestHandle

Order = tuple[Literal["add", "cancel"], RequestHandle] | None  # None ends the loop
Deliveries = list[tuple[RequestHandle, OutputChunk]]


class Dispatcher:
    def __init__(
        self,
        engine: EngineLoop,
        orders: SimpleQueue[Order],
        hand_over: Callable[[Deliveries], None],
    ) -> None:
        self._engine, self._orders, self._hand_over = engine, orders, hand_over
        self._handles: dict[GenerationRequest, RequestHandle] = {}
        self._advanced: set[RequestHandle] = set()
        self._due_at = 0.0

    def run(self) -> None:
        while self._take_orders():
            self._pass()
            if not self._engine.busy or time.monotonic() >= self._due_at:
                self._deliver()

    def _take_orders(self) -> bool:
        """Blocks while there is nothing to do. Returns whether to go on."""
        orders = [] if self._engine.busy else [self._orders.get()]
        orders += [self._orders.get() for _ in range(self._orders.qsize())]
        for order in orders:
            if order is None:
                return False
            self._add(order[1]) if order[0] == "add" else self._forget(order[1])
        if orders and self._engine.busy:  # a prompt's pass is next, and may be long
            self._deliver()
            self._due_at = 0.0  # and its first tokens should not wait
        return True

    def _add(self, handle: RequestHandle) -> None:
        self._advanced.add(handle)
        for generation in handle.exchange.generations:
            self._handles[generation] = handle
            self._engine.add(generation)

    def _forget(self, handle: RequestHandle) -> None:
        self._advanced.discard(handle)
        for generation in handle.exchange.generations:
            if self._handles.pop(generation, None):
                self._engine.cancel(generation)

    def _pass(self) -> None:
        for generation in self._engine.step() if self._engine.busy else ():
            if handle := self._handles.get(generation):
                self._advanced.add(handle)
            if not generation.remaining_tokens:
                self._due_at = 0.0

    def _deliver(self) -> None:
        deliveries = [
            (handle, delivery) for handle in self._advanced if (delivery := _collect(handle))
        ]
        self._advanced.clear()
        for handle, delivery in deliveries:
            if delivery.last:
                self._forget(handle)
        self._hand_over(deliveries)
        self._due_at = time.monotonic() + limits.HAND_OVER_S


def _collect(handle: RequestHandle) -> OutputChunk | None:
    try:
        return handle.collect()
    except Exception as error:  # whatever one answer's text provokes, the others go on
        return OutputChunk(last=True, error=as_request_error(error))


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    cause = (
        str(error)
        if isinstance(error, NtxError)
        else f"The server failed on this request: {error!r:.300}"
    )
    return RequestError(cause, status=500)

"""The engine thread's loop: takes requests between passes, and hands back what the passes made."""

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Literal

from ntx_gds.errors import NtxError
from ntx_gds.protocol.errors import RequestError
from ntx_gds.sampling.request import Generation
from ntx_gds.scheduler.loop import Scheduler
from ntx_gds.server import limits
from ntx_gds.server.request_handle import Delivery, Ticket

Order = tuple[Literal["add", "cancel"], Ticket] | None  # None ends the loop
Deliveries = list[tuple[Ticket, Delivery]]


class Dispatcher:
    def __init__(
        self, scheduler: Scheduler, orders: SimpleQueue[Order], hand_over: Callable[[Deliveries], None]
    ) -> None:
        self._scheduler, self._orders, self._hand_over = scheduler, orders, hand_over
        self._tickets: dict[Generation, Ticket] = {}
        self._advanced: set[Ticket] = set()
        self._due_at = 0.0

    def run(self) -> None:
        while self._take_orders():
            self._pass()
            if not self._scheduler.busy or time.monotonic() >= self._due_at:
                self._deliver()

    def _take_orders(self) -> bool:
        """Blocks while there is nothing to do. Returns whether to go on."""
        orders = [] if self._scheduler.busy else [self._orders.get()]
        orders += [self._orders.get() for _ in range(self._orders.qsize())]
        for order in orders:
            if order is None:
                return False
            self._add(order[1]) if order[0] == "add" else self._forget(order[1])
        if orders and self._scheduler.busy:  # a prompt's pass is next, and may be long
            self._deliver()
            self._due_at = 0.0  # and its first tokens should not wait
        return True

    def _add(self, ticket: Ticket) -> None:
        self._advanced.add(ticket)
        for generation in ticket.exchange.generations:
            self._tickets[generation] = ticket
            self._scheduler.add(generation)

    def _forget(self, ticket: Ticket) -> None:
        self._advanced.discard(ticket)
        for generation in ticket.exchange.generations:
            if self._tickets.pop(generation, None):
                self._scheduler.cancel(generation)

    def _pass(self) -> None:
        for generation in self._scheduler.step() if self._scheduler.busy else ():
            if ticket := self._tickets.get(generation):
                self._advanced.add(ticket)
            if not generation.room:
                self._due_at = 0.0

    def _deliver(self) -> None:
        deliveries = [(ticket, delivery) for ticket in self._advanced if (delivery := _collect(ticket))]
        self._advanced.clear()
        for ticket, delivery in deliveries:
            if delivery.last:
                self._forget(ticket)
        self._hand_over(deliveries)
        self._due_at = time.monotonic() + limits.HAND_OVER_S


def _collect(ticket: Ticket) -> Delivery | None:
    try:
        return ticket.collect()
    except Exception as error:  # whatever one answer's text provokes, the others go on
        return Delivery(last=True, error=as_request_error(error))


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    cause = str(error) if isinstance(error, NtxError) else f"The server failed on this request: {error!r:.300}"
    return RequestError(cause, status=500)

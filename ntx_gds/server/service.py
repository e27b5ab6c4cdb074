"""The model as the event loop sees it. One thread loads it, and runs every pass."""

import asyncio
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Literal

from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.disk_cache import DiskCacheConfig
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.protocol.body import parse_json
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.responder import Responder
from ntx_gds.protocol.openai.response import ResponseBuilder
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.server.dispatcher import Deliveries, Dispatcher, Order
from ntx_gds.server.loading import LoadReporter
from ntx_gds.server.metrics import Reading, read_scheduler
from ntx_gds.server.request_handle import OutputChunk, RequestHandle

_PARSERS = (
    4  # enough that a huge prompt holds up no other, and few enough to leave the engine the GIL
)


class Service:
    """Call it from the event loop only, and close it when the loop has ended."""

    def __init__(
        self,
        settings: Settings,
        workload: InteractiveWorkload,
        prompt_cache: DiskCacheConfig | None,
        reporter: Reporter,
    ) -> None:
        self._settings, self._prompt_cache = settings, prompt_cache
        self.workload, self.reporter = workload, LoadReporter(reporter)
        self._failed = False
        self._error: Exception | None = None  # what ended the engine thread
        self.reading: Reading | None = None
        self._responder: Responder | None = None
        self._opened = asyncio.Event()  # the header has been read, or cannot be
        self._orders = SimpleQueue[Order]()
        self._handles: set[RequestHandle] = set()
        self._parsers = ThreadPoolExecutor(_PARSERS, "parser")

    @property
    def status(self) -> Literal["loading", "ok", "failed"]:
        return "failed" if self._failed else "ok" if self.reporter.loaded else "loading"

    def start(self, address: str, give_up: Callable[[], None]) -> None:
        """`give_up` is called if the model cannot be loaded."""
        self._loop, self._give_up = asyncio.get_running_loop(), give_up
        self._thread = threading.Thread(
            target=self._run, args=(address,), name="engine", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Blocks until the pass has ended, and the engine is closed. Raises what stopped it, if anything did."""
        self._orders.put(None)
        self._thread.join()
        if self._error:
            raise self._error

    async def responder(self) -> Responder:
        await self._opened.wait()
        if self._failed or not self._responder:
            raise self._unavailable()
        return self._responder

    async def accept(self, url: str, body: bytes) -> ResponseBuilder:
        responder = await self.responder()
        return await self._loop.run_in_executor(
            self._parsers, lambda: responder.accept(url, parse_json(body))
        )

    @contextmanager
    def running(self, exchange: ResponseBuilder) -> Iterator[RequestHandle]:
        """Leaving cancels whatever is left of it."""
        if self._failed:
            raise self._unavailable()
        self._handles.add(handle := RequestHandle(exchange))
        self._orders.put(("add", handle))
        try:
            yield handle
        finally:
            if handle in self._handles:
                self._handles.remove(handle)
                self._orders.put(("cancel", handle))

    def _unavailable(self) -> RequestError:
        message = "The engine has stopped. The server's log says why; restart the server."
        return RequestError(message, status=503, code="engine_failed")

    def _deliver(self, deliveries: Deliveries) -> None:
        for handle, delivery in deliveries:
            handle.deliveries.put_nowait(delivery)
            if delivery.last:
                self._handles.discard(handle)

    def _fail(self) -> None:
        self._failed = True
        self._opened.set()
        self._deliver(
            [
                (handle, OutputChunk(last=True, error=self._unavailable()))
                for handle in self._handles
            ]
        )
        if not self.reporter.loaded:
            self._give_up()

    # The rest runs in the engine thread.

    def _run(self, address: str) -> None:
        try:
            runtime = Runtime(self._settings, self.reporter)
            self._responder = Responder(runtime)
            self._call(self._opened.set)
            self.reporter.note(f"Listening on {address}")
            with runtime.engine(self.workload, self._prompt_cache) as engine:
                self.reading, self.reporter.loaded = read_scheduler(engine), True
                self.reporter.note(f"Serving {self._responder.model_name} at {address}/v1")
                self._dispatch(engine)
        except Exception as error:
            self._error = error
            self._call(self._fail)

    def _dispatch(self, engine: EngineLoop) -> None:
        try:
            Dispatcher(engine, self._orders, partial(self._hand_over, engine)).run()
        except Exception as error:
            self._call(self._fail)  # now, since closing a broken engine may hang
            expected = isinstance(error, NtxError | OSError | MemoryError)
            cause = str(error) or repr(error) if expected else traceback.format_exc()
            self.reporter.warn(
                f"The engine has stopped, so every request fails until a restart. {cause}"
            )
            raise

    def _hand_over(self, engine: EngineLoop, deliveries: Deliveries) -> None:
        self.reading = read_scheduler(engine)
        if deliveries:
            self._call(partial(self._deliver, deliveries))

    def _call(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(callback)

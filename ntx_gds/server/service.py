"""The service is the model as the event loop sees it. The engine thread does the work."""

import asyncio
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.disk_cache import DiskCacheConfig
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.responder import Responder
from ntx_gds.protocol.response import ResponseBuilder
from ntx_gds.protocol.validation.body import load_json
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.scheduler.thread import EngineThread
from ntx_gds.server.defaults import ServerDefaults
from ntx_gds.server.dispatcher import Dispatcher, Outputs
from ntx_gds.server.loading import LoadReporter
from ntx_gds.server.metrics import EngineSnapshot, take_snapshot
from ntx_gds.server.parsing import ParserPools
from ntx_gds.server.request_handle import OutputChunk, RequestHandle
from ntx_gds.tokenizer.context_limit import ContextLimit


class Service:
    """Call it from the event loop only, and close it when the loop has ended."""

    def __init__(
        self,
        settings: Settings,
        workload: InteractiveWorkload,
        prompt_cache: DiskCacheConfig | None,
        reporter: Reporter,
        defaults: ServerDefaults,
    ) -> None:
        self.request_defaults = defaults.requests  # They gain the file's sampling once it is read.
        self._defaults = defaults
        self.workload = workload
        self.reporter = LoadReporter(reporter)
        self.snapshot: EngineSnapshot | None = None
        self._settings = settings
        self._prompt_cache = prompt_cache
        self._failed = False
        self._error: BaseException | None = None  # This is what ended the engine thread.
        self._model_paths: list[Path] = []
        self._responder: Responder | None = None
        self._planned = asyncio.Event()  # The context is known, or the model cannot be loaded.
        self._dispatcher = Dispatcher(self._hand_over)
        self._handles: set[RequestHandle] = set()
        self._parsers = ParserPools(is_engine_busy=lambda: bool(self._handles))

    @property
    def status(self) -> Literal["loading", "ok", "failed"]:
        if self._failed:
            return "failed"
        return "ok" if self.reporter.loaded else "loading"

    def start(self, address: str, give_up: Callable[[], None]) -> None:
        """Starts loading the model. `give_up` is called if it cannot be loaded."""
        self._loop = asyncio.get_running_loop()
        self._give_up = give_up
        self._thread = EngineThread(self._load(address), self._dispatcher, self._on_exit)

    def close(self) -> None:
        """Blocks until the model is unloaded. A pass of prompts stops within a layer.

        Raises the error that stopped the engine, if one did.
        """
        self._thread.stop()
        if self._error:
            raise self._error

    async def responder(self) -> Responder:
        """Waits for the model's tokenizer and its plan, but not for its weights."""
        await self._planned.wait()
        if self._failed or not self._responder:
            raise self._unavailable()
        return self._responder

    async def accept(self, url: str, body: bytes) -> ResponseBuilder:
        """Parses and tokenizes a request, off the event loop. Cancelling it drops that work."""
        responder = await self.responder()

        def parse() -> ResponseBuilder:
            return responder.accept(url, load_json(body), self.request_defaults)

        return await self._parsers.run(parse, len(body))

    @contextmanager
    def running(self, builder: ResponseBuilder) -> Iterator[RequestHandle]:
        """Submits a request to the engine. Leaving the block cancels whatever is left of it."""
        if self._failed:
            raise self._unavailable()
        handle = RequestHandle(builder)
        self._handles.add(handle)
        self._thread.post(partial(self._dispatcher.add, handle))
        try:
            yield handle
        finally:
            if handle in self._handles:
                self._handles.remove(handle)
                self._thread.post(partial(self._dispatcher.cancel, handle))
                self._thread.cancel(builder.generations)

    def _unavailable(self) -> RequestError:
        message = "The engine has stopped. The server's log says why; restart the server."
        cause = str(self._error)
        named_paths = [path for path in self._model_paths if str(path) in cause]
        if isinstance(self._error, NtxError) and named_paths:
            for path in named_paths:  # A file's folder is none of a client's business.
                cause = cause.replace(str(path), path.name)
            message = f"The engine has stopped, so restart the server. {cause}"
        return RequestError(message, status=503, code="engine_failed")

    def _enqueue_outputs(self, outputs: Outputs) -> None:
        for handle, chunk in outputs:
            handle.output_queue.put_nowait(chunk)
            if chunk.last:
                self._handles.discard(handle)

    def _fail(self) -> None:
        """Fails every open request, and all later ones."""
        self._failed = True
        self._planned.set()
        failure = OutputChunk(last=True, error=self._unavailable())
        self._enqueue_outputs([(handle, failure) for handle in self._handles])
        if not self.reporter.loaded:
            self._give_up()

    # The rest runs on the engine thread.

    @contextmanager
    def _load(self, address: str) -> Iterator[EngineLoop]:
        runtime = Runtime(self._settings, self.reporter, template_file=self._defaults.template_file)
        self._model_paths = [path for file in runtime.files for path in file.shards]
        responder = Responder(runtime)
        self.request_defaults = self._defaults.apply(runtime, responder)
        self.reporter.note(f"Listening on {address}")

        def accept_requests(limit: ContextLimit) -> None:
            responder.model.limit = limit
            self._responder = responder
            self._call_on_loop(self._planned.set)
            # From here on this thread mostly waits for CUDA and the disk, so the GIL is free.
            threading.Thread(target=runtime.tokenizer.prepare, name="tokenizer").start()

        with runtime.engine(
            self.workload, self._prompt_cache, on_plan=accept_requests, warm=True
        ) as engine:
            runtime.tokenizer.prepare()
            self.snapshot = take_snapshot(engine)
            self.reporter.loaded = True
            self.reporter.note(f"Serving {responder.model.name} at {address}/v1")
            try:
                yield engine
            except Exception as error:
                # Clients are told before the engine is closed, since closing a broken one may hang.
                self._error = error
                self._call_on_loop(self._fail)
                self._log_failure(error)
                raise

    def _log_failure(self, error: Exception) -> None:
        if isinstance(error, NtxError | OSError | MemoryError):
            cause = str(error) or repr(error)
        else:
            cause = traceback.format_exc()
        self.reporter.warn(
            f"The engine has stopped, so every request fails until a restart. {cause}"
        )

    def _on_exit(self, error: BaseException | None) -> None:
        if error:
            self._error = error
            self._call_on_loop(self._fail)

    def _hand_over(self, engine: EngineLoop, outputs: Outputs) -> None:
        self.snapshot = take_snapshot(engine)
        if outputs:
            self._call_on_loop(partial(self._enqueue_outputs, outputs))

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The event loop has ended.
            self._loop.call_soon_threadsafe(callback)

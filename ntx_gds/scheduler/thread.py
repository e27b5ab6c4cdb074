"""A scheduler on a thread of its own, which steps only while a caller waits for it.

CUDA ties a context to a thread, and Ctrl-C must not land within a pass. Callers on any threads share passes.

The garbage collector closes a forgotten LLM or stream at any allocation, whatever locks that thread holds. So work is
posted to a SimpleQueue, whose `put` is reentrant: an executor's `submit` takes a lock that all executors share.
"""

import atexit
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from ntx_gds.errors import NtxError
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.scheduler.loop import EngineLoop

_T = TypeVar("_T")
_CLOSED = "This LLM has been closed, or its engine has failed. Make a new one."


class EngineThread:
    def __init__(self, loading: AbstractContextManager[EngineLoop]) -> None:
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._scheduler: EngineLoop | None = None
        self._cleanup, self._closed = ExitStack(), False
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        atexit.register(self.close)
        self._thread.start()
        try:
            self._post(partial(self._load, loading)).result()
        except BaseException:
            self.close(wait=False)
            raise

    def close(self, wait: bool = True) -> None:
        self._closed = True
        self._post(self._unload)
        self._queue.put(None)
        if wait:
            self._thread.join()

    def run(self, requests: Sequence[GenerationRequest]) -> Generator[tuple[int, str], None, None]:
        """Runs them together, and yields their text one after another, by number. Closing it cancels the rest."""
        try:
            self._post(partial(self._for_each, EngineLoop.add, requests))
            for number, request in enumerate(requests):
                ended = False
                while not ended:
                    advanced = self._post(partial(self._advance, request))
                    if self._closed:  # asked after posting, so work that is waited for is ahead of the queue's end
                        raise NtxError(_CLOSED)
                    text, ended = advanced.result()
                    if text:
                        yield number, text
        finally:
            self._post(partial(self._for_each, EngineLoop.cancel, requests))

    def _post(self, work: Callable[[], _T]) -> Future[_T]:
        outcome: Future[_T] = Future()
        self._queue.put(partial(_settle, outcome, work))
        return outcome

    def _serve(self) -> None:
        while work := self._queue.get():
            work()
            del work  # an error's traceback would keep the caller's LLM alive
        atexit.unregister(self.close)

    def _load(self, loading: AbstractContextManager[EngineLoop]) -> None:
        self._scheduler = self._cleanup.enter_context(loading)

    def _unload(self) -> None:
        self._scheduler = None
        self._cleanup.close()

    def _for_each(
        self,
        act: Callable[[EngineLoop, GenerationRequest], None],
        requests: Sequence[GenerationRequest],
    ) -> None:
        for request in requests:
            if self._scheduler and request.remaining_tokens:
                act(self._scheduler, request)

    def _advance(self, request: GenerationRequest) -> tuple[str, bool]:
        """Takes a pass, unless one that was taken for another has left something to report."""
        if not self._scheduler:
            raise NtxError(_CLOSED)
        if not (text := request.read()) and request.remaining_tokens:
            try:
                self._scheduler.step()
            except Exception:
                self._unload()
                raise
            text = request.read()
        if request.error:
            raise request.error
        return text, not request.remaining_tokens


def _settle(outcome: Future[_T], work: Callable[[], _T]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)

"""A request handle is what the event loop and the engine thread share about one request."""

import asyncio
import threading
from typing import NamedTuple

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.formatting.sse import encode_json
from ntx_gds.protocol.response import ResponseBuilder
from ntx_gds.server import limits


class OutputChunk(NamedTuple):
    """Carries encoded bytes of a response, or its error, from the engine thread to the loop."""

    data: bytes = b""
    last: bool = False
    error: RequestError | None = None


class RequestHandle:
    """Links a request's response builder to the queue from which its response is written.

    From submission until the last output chunk, the builder belongs to the engine thread, and the
    event loop reaches it only through `keep_alive`. The queue always belongs to the event loop.
    """

    def __init__(self, builder: ResponseBuilder) -> None:
        self.builder = builder
        self.output_queue = asyncio.Queue[OutputChunk]()
        self.sent_bytes = 0  # Only the event loop writes this.
        self._collected_bytes = 0  # Only the engine thread writes this.
        self._builder_lock = threading.Lock()

    def collect(self) -> OutputChunk | None:
        """Encodes the output that is ready, if any is. Raises RequestError if a generation failed.

        Call it on the engine thread, between passes.
        """
        finished = self.builder.finished
        if not self.builder.stream:
            if not finished:
                return None
            return OutputChunk(encode_json(self.builder.whole_response()), last=True)

        # A slow client's generations go on, but their output waits in them as tokens and text.
        unsent_bytes = self._collected_bytes - self.sent_bytes
        if unsent_bytes > limits.MAX_UNSENT_BYTES and not finished:
            return None
        with self._builder_lock:
            data = b"".join(map(self.builder.encode_chunk, self.builder.chunks()))
            self._collected_bytes += len(data)
        if finished:
            return OutputChunk(data + self.builder.stream_end, last=True)
        return OutputChunk(data) if data else None

    def keep_alive(self) -> bytes:
        """Returns what fills a stream's silence. Call it on the event loop.

        It may be a numbered event, which must not overtake output that is already on its way.
        """
        with self._builder_lock:
            if self._collected_bytes > self.sent_bytes:
                return b""
            return self.builder.encode_keep_alive()

"""What the event loop and the engine thread share about one request."""

import asyncio
import json
from typing import Any, NamedTuple

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.response import ResponseBuilder
from ntx_gds.server import limits


class OutputChunk(NamedTuple):
    data: bytes = b""
    last: bool = False
    error: RequestError | None = None


class RequestHandle:
    """From being submitted until its last delivery, the exchange belongs to the engine thread."""

    def __init__(self, exchange: ResponseBuilder) -> None:
        self.exchange = exchange
        self.deliveries = asyncio.Queue[OutputChunk]()
        self.sent_bytes = 0  # only the event loop writes this
        self._made_bytes = 0

    def collect(self) -> OutputChunk | None:
        """For the engine thread, between passes. Raises RequestError if a generation has failed."""
        exchange = self.exchange
        if not exchange.stream:
            return (
                OutputChunk(encode_json(exchange.response()), last=True) if exchange.ended else None
            )
        if self._made_bytes - self.sent_bytes > limits.MAX_UNSENT_BYTES and not exchange.ended:
            return None
        data = b"".join(map(encode_event, exchange.chunks()))
        self._made_bytes += len(data)
        if exchange.ended:
            return OutputChunk(data + b"data: [DONE]\n\n", last=True)
        return OutputChunk(data) if data else None


def encode_json(value: Any) -> bytes:
    """ASCII, since some clients end a line at U+2028."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def encode_event(value: Any) -> bytes:
    return b"data: %s\n\n" % encode_json(value)

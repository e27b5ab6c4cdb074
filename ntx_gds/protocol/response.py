"""A response builder is what every adapter makes of a request, and what its caller runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.formatting import sse
from ntx_gds.protocol.request import Json
from ntx_gds.sampling.request import GenerationRequest


class ResponseBuilder(ABC):
    """Holds a request's generations, and builds the response from them, whole or as a stream.

    The caller adds `generations` to an engine. Use the builder between passes, never during one.
    Building raises a RequestError with status 500 if any generation has failed.
    """

    stream_end = b""  # These bytes follow the last chunk of a stream that did not fail.

    def __init__(self, generations: Sequence[GenerationRequest], *, stream: bool) -> None:
        self.generations = list(generations)
        self.stream = stream

    @property
    def finished(self) -> bool:
        """Tells whether every generation has finished."""
        return all(generation.finished for generation in self.generations)

    @property
    def json_cut_short(self) -> bool:
        """Tells whether any answer's JSON or tool call is not whole. Read it after the response."""
        return any(each.is_structured and each.cut_short_by for each in self.generations)

    def chunks(self) -> list[Json]:
        """Returns the stream's chunks that are new since the last call."""
        self._raise_if_failed()
        return self._make_chunks()

    def whole_response(self) -> Json:
        """Returns the whole response. Call it once every generation has finished."""
        self._raise_if_failed()
        return self._make_whole_response()

    def encode_chunk(self, chunk: Json) -> bytes:
        """Encodes a chunk as a server-sent event."""
        return sse.encode_event(chunk)

    def encode_keep_alive(self) -> bytes:
        """Encodes what fills a stream's silence. It alone may be called during a pass."""
        return sse.COMMENT

    def encode_error(self, error: RequestError) -> bytes:
        """Encodes the event that ends a stream which has failed."""
        return sse.encode_event(error.body())

    @abstractmethod
    def _make_chunks(self) -> list[Json]:
        """Formats the output that is new since the last call."""

    @abstractmethod
    def _make_whole_response(self) -> Json:
        """Formats all of the output."""

    def _raise_if_failed(self) -> None:
        for generation in self.generations:
            if generation.error:
                raise RequestError(str(generation.error), status=500)


class ReadyResponse(ResponseBuilder):
    """Holds a response that needs no generation, such as a count of tokens."""

    def __init__(self, body: Json) -> None:
        super().__init__([], stream=False)
        self._body = body

    def _make_chunks(self) -> list[Json]:
        return []

    def _make_whole_response(self) -> Json:
        return self._body

"""A choice formats the output of one generation as entries for a response's `choices`.

Streamed and whole responses take the same path. A choice adds up its stream entries as it makes
them, and its whole entry is that sum, so the two cannot disagree.
"""

from abc import ABC, abstractmethod
from typing import Any

from ntx_gds.protocol.openai.logprobs import LogprobsFormatter
from ntx_gds.protocol.request import Json
from ntx_gds.sampling.request import GenerationRequest


class Choice(ABC):
    """Holds what the choices of both routes share. `logprobs` is None unless they are wanted."""

    def __init__(
        self, index: int, generation: GenerationRequest, logprobs: LogprobsFormatter | None
    ) -> None:
        self.generation = generation
        self._index = index
        self._logprobs = logprobs
        self._all_logprobs: dict[str, list[Any]] = {}
        self._finished = False

    def stream_entries(self) -> list[Json]:
        """Returns the entries that are new since the last call. Each goes in a chunk of its own."""
        if self._finished:
            return []
        self._finished = self.generation.remaining_tokens == 0
        return self._make_stream_entries()

    def whole_entry(self) -> Json:
        """Returns the entry for a response that is not streamed."""
        self.stream_entries()  # This adds the unread output to the sums.
        return self._make_whole_entry()

    def is_json_cut_short(self) -> bool:
        """Tells whether the finished answer was to be JSON or tool calls, and is not whole."""
        return self.generation.is_structured and self.generation.cut_short_by is not None

    @abstractmethod
    def _make_stream_entries(self) -> list[Json]:
        """Formats the generation's new output, and adds it to the sums."""

    @abstractmethod
    def _make_whole_entry(self) -> Json:
        """Formats the sums."""

    def _entry(
        self, key: str, value: Any, logprobs: Json | None = None, finish_reason: str | None = None
    ) -> Json:
        return {
            "index": self._index,
            key: value,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
        }

    def _record_logprobs(self, logprobs: Json) -> Json | None:
        """Adds new logprobs to the sums. Returns them, or None if they cover no token."""
        for key, values in logprobs.items():
            self._all_logprobs.setdefault(key, []).extend(values)
        return logprobs if any(logprobs.values()) else None

"""A choice formats the output of one generation as entries for a response's `choices`.

Streamed and whole responses take the same path. A choice adds up its stream entries as it makes
them, and its whole entry is that sum, so the two cannot disagree.
"""

import secrets
from abc import ABC, abstractmethod
from typing import Any

from ntx_gds.protocol.openai.logprobs import LogprobsFormatter
from ntx_gds.protocol.output_parser import OutputParser
from ntx_gds.protocol.tools.formats import ToolCallFormat
from ntx_gds.protocol.tools.streaming import JsonObjectScanner, ToolCallDelta
from ntx_gds.sampling.request import GenerationRequest

Json = dict[str, Any]

_CALL_ID_BYTES = 12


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
        return self._make_stream_entries(self.generation.read_text())

    def whole_entry(self) -> Json:
        """Returns the entry for a response that is not streamed."""
        self.stream_entries()  # This adds the unread output to the sums.
        return self._make_whole_entry()

    def is_json_cut_short(self) -> bool:
        """Tells whether the finished answer was to be JSON or tool calls, and is not whole."""
        return self.generation.is_structured and self.generation.cut_short_by is not None

    @abstractmethod
    def _make_stream_entries(self, text: str) -> list[Json]:
        """Formats the generation's new text, and adds it to the sums."""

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


class CompletionChoice(Choice):
    """Formats a choice of /v1/completions. Its text starts with `echo`."""

    def __init__(
        self,
        index: int,
        generation: GenerationRequest,
        logprobs: LogprobsFormatter | None,
        echo: str,
    ) -> None:
        super().__init__(index, generation, logprobs)
        self._unsent_echo = echo
        self._text = ""

    def _make_stream_entries(self, text: str) -> list[Json]:
        text = self._unsent_echo + text
        self._unsent_echo = ""
        self._text += text
        logprobs = None
        if self._logprobs:
            logprobs = self._record_logprobs(self._logprobs.next_for_completion())
        finish_reason = self.generation.finish_reason if self._finished else None
        if text or logprobs or finish_reason:
            return [self._entry("text", text, logprobs, finish_reason)]
        return []

    def _make_whole_entry(self) -> Json:
        logprobs = self._all_logprobs or None
        return self._entry("text", self._text, logprobs, self.generation.finish_reason)


class ChatChoice(Choice):
    """Formats a choice of /v1/chat/completions.

    Its stream has one entry for the role, then the deltas, and last one for the finish reason.
    """

    def __init__(
        self,
        index: int,
        generation: GenerationRequest,
        logprobs: LogprobsFormatter | None,
        parser: OutputParser,
        tool_format: ToolCallFormat | None,
    ) -> None:
        super().__init__(index, generation, logprobs)
        self._parser = parser
        self._tool_format = tool_format
        self._role_sent = False
        self._unparsed_text = ""  # This is the whole answer, as the model wrote it.
        self._reasoning = ""
        self._content = ""
        self._tool_calls: list[Json] = []

    def is_json_cut_short(self) -> bool:
        self.stream_entries()  # This parses any unread calls.
        has_json = self.generation.is_structured or bool(self._tool_calls)
        return has_json and self._finish_reason() == "length"

    def _make_stream_entries(self, text: str) -> list[Json]:
        entries = []
        if not self._role_sent:
            entries.append(self._entry("delta", {"role": "assistant", "content": ""}))
            self._role_sent = True

        logprobs = None
        if self._logprobs:
            logprobs = self._record_logprobs(self._logprobs.next_for_chat())
        deltas = self._make_deltas(text)
        if logprobs and not deltas:  # The text is held back, but its logprobs are not.
            deltas = [{}]
        for delta in deltas:
            entries.append(self._entry("delta", delta, logprobs))
            logprobs = None  # Only the first delta carries them.

        if self._finished:
            entries.append(self._entry("delta", {}, finish_reason=self._finish_reason()))
        return entries

    def _make_whole_entry(self) -> Json:
        has_only_calls = self._tool_calls and not self._content
        content = None if has_only_calls else self._content
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if self._reasoning:
            message["reasoning_content"] = self._reasoning
        if self._tool_calls:
            message["tool_calls"] = self._tool_calls
        logprobs = self._all_logprobs or None
        return self._entry("message", message, logprobs, self._finish_reason())

    def _finish_reason(self) -> str:
        reason = self.generation.finish_reason
        if not self._tool_calls:
            return reason
        stop_string = self.generation.stop_string
        is_cut = self._cuts_last_call(stop_string) if stop_string else reason == "length"
        return "length" if is_cut else "tool_calls"

    def _cuts_last_call(self, stop_string: str) -> bool:
        """A stop string such as `</tool_call>` comes after the arguments, and does no harm."""
        last_arguments = self._tool_calls[-1]["function"]["arguments"]
        if JsonObjectScanner().find_end(last_arguments) is None:
            return True
        if self._tool_format is None:
            return False
        return self._tool_format.stops_between_arguments(self._unparsed_text, stop_string)

    def _make_deltas(self, text: str) -> list[Json]:
        """Parses new text. Each delta has one field, as some clients read only the first."""
        self._unparsed_text += text
        reasoning, content, call_deltas = self._parser.parse(text, self._finished)
        deltas: list[Json] = []
        if reasoning:
            self._reasoning += reasoning
            deltas.append({"reasoning_content": reasoning})
        if content:
            self._content += content
            deltas.append({"content": content})
        for call_delta in call_deltas:
            deltas.append({"tool_calls": [self._record_call_delta(call_delta)]})
        return deltas

    def _record_call_delta(self, delta: ToolCallDelta) -> Json:
        """Adds a delta to the whole tool calls. Returns it in the shape that streams have."""
        if delta.name is None:
            self._tool_calls[-1]["function"]["arguments"] += delta.arguments
            index = len(self._tool_calls) - 1
            return {"index": index, "function": {"arguments": delta.arguments}}

        index = len(self._tool_calls)
        call_id = f"call_{secrets.token_hex(_CALL_ID_BYTES)}"
        function = {"name": delta.name, "arguments": delta.arguments}
        # The whole call gets a copy, since later deltas add to its arguments.
        self._tool_calls.append({"id": call_id, "type": "function", "function": dict(function)})
        return {"index": index, "id": call_id, "type": "function", "function": function}

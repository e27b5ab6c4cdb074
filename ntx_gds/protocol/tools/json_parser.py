"""This streaming parser finds tool calls that are JSON objects (Hermes, Llama and Granite).

It is a state machine with one method for each state. This is how it goes through a Granite answer:

    text                         state        output
    Let me look.<|tool_call|>    content      the content "Let me look."
    [                            list_start
    {"name": "f", "arguments":   header       a delta with the name "f"
    {"a": 1}                     arguments    deltas with this text, as it arrives
                                 call_end
    , "id": 7}                   extra_keys
    ]                            after_call
    Done.                        content      the content "Done."

A call is certain as soon as its header has been seen, so its arguments stream. If the keys come
in any other order, the parser waits for the whole object, and gives the call in one delta.
"""

import json
import re
from collections.abc import Callable, Collection

from ntx_gds.chat.reasoning import certain_length
from ntx_gds.protocol.body import parse_json
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.tools.formats import END_MARKER, ToolCallFormat
from ntx_gds.protocol.tools.streaming import JsonObjectScanner, ToolCallDelta

# This matches `{"name": "f", "arguments": ` once the arguments' opening brace has arrived.
_HEADER = re.compile(
    r'\{\s*"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_LIST_START = re.compile(r"\s*\[?\s*")
_SEPARATORS = re.compile(rf"(?:[\s,;\]]|{END_MARKER})*")


class JsonCallParser:
    """Implements `ToolCallParser` for the formats in which a call is one JSON object.

    Without a marker, an object is a call only if it opens the answer or follows another call, and
    names one of `unmarked_names`.

    Each state's method consumes what it can of `_buffer`. It returns True if it has moved to
    another state, and False if it needs more text.
    """

    def __init__(self, tool_format: ToolCallFormat, unmarked_names: Collection[str]) -> None:
        self._markers = tool_format.markers
        self._marker_pattern = re.compile("|".join(map(re.escape, tool_format.markers)))
        self._unmarked_names = unmarked_names
        self._state: Callable[[], bool] = self._in_content
        if unmarked_names:
            self._state = self._in_list_start
        self._buffer = ""
        # This is the marker, bracket and whitespace before a possible call. It is dropped if a
        # call follows, and is content otherwise.
        self._prefix = ""
        self._seen_marker = False
        self._scanner = JsonObjectScanner()
        self._num_scanned = 0  # In the header state, the scanner has seen this much of the buffer.
        self._content = ""
        self._deltas: list[ToolCallDelta] = []

    def push(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        self._buffer += text
        while self._state():
            pass
        content = self._content
        deltas = self._deltas
        self._content = ""
        self._deltas = []
        return content, deltas

    def finish(self) -> tuple[str, list[ToolCallDelta]]:
        if self._state in (self._in_call_end, self._after_call):
            return "", []  # The buffer holds at most the start of an end marker.
        return self._prefix + self._buffer, []

    def _in_content(self) -> bool:
        marker = self._marker_pattern.search(self._buffer)
        if marker is None:
            self._content += self._take(certain_length(self._buffer, self._markers))
            return False
        content_length = len(self._buffer[: marker.start()].rstrip())
        self._content += self._take(content_length)
        self._prefix = self._take(marker.end() - content_length)
        self._seen_marker = True
        self._state = self._in_list_start
        return True

    def _in_list_start(self) -> bool:
        start = _match_length(_LIST_START, self._buffer)
        if start == len(self._buffer):
            return False
        if self._buffer[start] == "{":
            self._prefix += self._take(start)
            self._scanner = JsonObjectScanner()
            self._num_scanned = 0
            self._state = self._in_header
        else:
            self._fall_back_to_content(0)
        return True

    def _in_header(self) -> bool:
        """Waits for the usual header or else for the object's end, and consumes nothing before."""
        header = _HEADER.match(self._buffer)
        if header and self._accepts(header["name"]):
            self._start_call(ToolCallDelta(header["name"], ""), header.end())
            self._scanner = JsonObjectScanner()
            self._state = self._in_arguments
            return True

        end = self._scanner.find_end(self._buffer, self._num_scanned)
        self._num_scanned = len(self._buffer)
        if end is None:
            return False
        call = _parse_whole_call(self._buffer[:end])
        if call and self._accepts(call.name):
            self._start_call(call, end)
            self._state = self._after_call
        else:
            self._fall_back_to_content(end)
        return True

    def _in_arguments(self) -> bool:
        end = self._scanner.find_end(self._buffer)
        arguments = self._take(len(self._buffer) if end is None else end)
        if arguments:
            self._deltas.append(ToolCallDelta(None, arguments))
        if end is None:
            return False
        self._state = self._in_call_end
        return True

    def _in_call_end(self) -> bool:
        """Checks whether the call's object goes on. Small models often leave out its last brace."""
        self._buffer = self._buffer.lstrip()
        if not self._buffer:
            return False
        if self._buffer[0] in ",}":
            self._scanner = JsonObjectScanner(depth=1)
            self._state = self._in_extra_keys
        else:
            self._state = self._after_call
        return True

    def _in_extra_keys(self) -> bool:
        """Drops the rest of the call's object, through its closing brace."""
        end = self._scanner.find_end(self._buffer)
        if end is None:
            self._buffer = ""
            return False
        self._take(end)
        self._state = self._after_call
        return True

    def _after_call(self) -> bool:
        self._take(_match_length(_SEPARATORS, self._buffer))
        if END_MARKER.startswith(self._buffer):  # This holds for an empty buffer too.
            return False
        self._state = self._in_list_start if self._buffer[0] == "{" else self._in_content
        return True

    def _accepts(self, name: str | None) -> bool:
        return self._seen_marker or name in self._unmarked_names

    def _start_call(self, delta: ToolCallDelta, length: int) -> None:
        """Emits a call's first delta in place of the prefix and `length` buffered characters."""
        self._deltas.append(delta)
        self._prefix = ""
        self._take(length)

    def _fall_back_to_content(self, length: int) -> None:
        """Emits the prefix and `length` buffered characters as content, since they are no call."""
        self._content += self._prefix + self._take(length)
        self._prefix = ""
        self._state = self._in_content

    def _take(self, length: int) -> str:
        text = self._buffer[:length]
        self._buffer = self._buffer[length:]
        return text


def _match_length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0


def _parse_whole_call(text: str) -> ToolCallDelta | None:
    """Parses a complete JSON object as a call. Returns None if it is not one."""
    try:
        call = parse_json(text)
        assert isinstance(call, dict)
        arguments = call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = parse_json(arguments)
    except RequestError:
        return None
    name = call.get("name")
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        return None
    return ToolCallDelta(name, json.dumps(arguments, ensure_ascii=False))

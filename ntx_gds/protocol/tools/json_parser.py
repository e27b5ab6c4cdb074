"""Finds tool calls that are JSON objects, as the text arrives."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ntx_gds.chat.reasoning import certain_length
from ntx_gds.protocol.body import parse_json
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.tools.formats import END_MARKER, ToolCallFormat

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_LIST_START = re.compile(r"\s*\[?\s*")
_BETWEEN = re.compile(rf"(?:[\s,;\]]|{END_MARKER})*")


@dataclass
class CallDelta:
    """With a name it starts a call. Without one it adds to the arguments of the latest."""

    name: str | None
    arguments: str


class Nesting:
    """Finds the end of a JSON object that arrives in parts."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._quoted, self._escaped = depth, False, False

    def end(self, text: str, start: int = 0) -> int | None:
        for at, char in enumerate(text[start:], start):
            if self._quoted:
                self._quoted, self._escaped = (
                    self._escaped or char != '"',
                    char == "\\" and not self._escaped,
                )
            elif char == '"':
                self._quoted = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    return at + 1
        return None


class CallParser:
    """What turns out not to be a call is content, unchanged. The sums do not depend on how the text was cut.

    Each state reads from `_held`, and returns whether the next state can go on without more text.
    """

    def __init__(self, style: ToolCallFormat, bare_names: Collection[str]) -> None:
        """Without a marker, only an object that names one of `bare_names` is a call."""
        self._markers, self._bare_names = style.markers, bare_names
        self._marker = re.compile("|".join(map(re.escape, style.markers)))
        self._state: Callable[[], bool] = self._opening if bare_names else self._text
        self._held = self._lead = (
            ""  # the lead is what stands before a possible call, and goes if it is one
        )
        self._marked, self._nesting, self._scanned = False, Nesting(), 0
        self._content, self._calls = "", list[CallDelta]()

    def push(self, text: str) -> tuple[str, list[CallDelta]]:
        self._held += text
        while self._state():
            pass
        found = self._content, self._calls
        self._content, self._calls = "", []
        return found

    def finish(self) -> tuple[str, list[CallDelta]]:
        """What was still waiting."""
        return "" if self._state in (
            self._call_end,
            self._after_call,
        ) else self._lead + self._held, []

    def _text(self) -> bool:
        marker = self._marker.search(self._held)
        certain = (
            len(self._held[: marker.start()].rstrip())
            if marker
            else certain_length(self._held, self._markers)
        )
        self._content += self._take(certain)
        if marker:
            self._lead, self._marked, self._state = (
                self._take(marker.end() - certain),
                True,
                self._opening,
            )
        return bool(marker)

    def _opening(self) -> bool:
        rest = self._held[_skip(_LIST_START, self._held) :]
        if rest.startswith("{"):
            self._lead += self._take(len(self._held) - len(rest))
            self._nesting, self._scanned, self._state = Nesting(), 0, self._object
        elif rest:
            self._give_up(0)
        return bool(rest)

    def _object(self) -> bool:
        """A call in the usual order streams. In any other it waits for its end."""
        if (head := _HEAD.match(self._held)) and self._is_call(head[1]):
            self._start(head[1], "", head.end())
            self._nesting, self._state = Nesting(), self._arguments
            return True
        end, self._scanned = self._nesting.end(self._held, self._scanned), len(self._held)
        if end is None:
            return False
        if (call := _whole_call(self._held[:end])) and self._is_call(call[0]):
            self._start(*call, end)
            self._state = self._after_call
        else:
            self._give_up(end)
        return True

    def _arguments(self) -> bool:
        end = self._nesting.end(self._held)
        if text := self._take(end or len(self._held)):
            self._calls.append(CallDelta(None, text))
        if end:
            self._state = self._call_end
        return bool(end)

    def _call_end(self) -> bool:
        """Small models often leave out the last brace."""
        self._held = self._held.lstrip()
        if self._held:
            self._nesting, self._state = (
                Nesting(1),
                self._other_keys if self._held[0] in ",}" else self._after_call,
            )
        return bool(self._held)

    def _other_keys(self) -> bool:
        end = self._nesting.end(self._held)
        self._take(end or len(self._held))
        if end:
            self._state = self._after_call
        return bool(end)

    def _after_call(self) -> bool:
        self._take(_skip(_BETWEEN, self._held))
        if END_MARKER.startswith(self._held):
            return False
        self._state = self._opening if self._held[0] == "{" else self._text
        return True

    def _is_call(self, name: str) -> bool:
        return self._marked or name in self._bare_names

    def _start(self, name: str, arguments: str, length: int) -> None:
        self._calls.append(CallDelta(name, arguments))
        self._lead, self._held = "", self._held[length:]

    def _give_up(self, length: int) -> None:
        self._content += self._lead + self._take(length)
        self._lead, self._state = "", self._text

    def _take(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        return text


def _skip(pattern: re.Pattern[str], text: str) -> int:
    return match.end() if (match := pattern.match(text)) else 0


def _whole_call(text: str) -> tuple[str, str] | None:
    try:
        call = parse_json(text)
        assert isinstance(call, dict)
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except RequestError:
        return None
    if not (isinstance(name := call.get("name"), str) and name and isinstance(arguments, dict)):
        return None
    return name, json.dumps(arguments, ensure_ascii=False)

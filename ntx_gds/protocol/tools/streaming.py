"""This module holds what the two streaming tool-call parsers share."""

from dataclasses import dataclass
from typing import Protocol


@dataclass
class ToolCallDelta:
    """Starts a tool call if it has a name. Otherwise it adds to the latest call's arguments."""

    name: str | None
    arguments: str  # This is a piece of JSON text.


class ToolCallParser(Protocol):
    """Separates tool calls from content, as the text of one answer arrives.

    Text that may still become a call is held back. If it turns out not to be one, it comes out as
    content, unchanged. The joined results do not depend on where the text was cut.
    """

    def push(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        """Takes new text. Returns the content and the deltas that have become certain."""

    def finish(self) -> tuple[str, list[ToolCallDelta]]:
        """Ends the text. Returns the content and the deltas that were still held back."""


class JsonObjectScanner:
    """Finds the end of a JSON object that arrives in pieces, by counting braces outside strings.

    `depth` is the number of braces that are already open.
    """

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._in_string = False
        self._after_backslash = False

    def find_end(self, text: str, start: int = 0) -> int | None:
        """Scans `text[start:]`, which must follow what earlier calls have scanned.

        Returns the index in `text` just past the closing brace, or None if that is yet to come.
        """
        for index, char in enumerate(text[start:], start):
            if self._in_string:
                if self._after_backslash:
                    self._after_backslash = False
                elif char == "\\":
                    self._after_backslash = True
                elif char == '"':
                    self._in_string = False
            elif char == '"':
                self._in_string = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None

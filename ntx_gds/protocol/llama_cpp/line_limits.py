"""This module ends an editor's suggestion at a line, by indentation or by time."""

import re
import time
from collections.abc import Sequence

from ntx_gds.tokenizer.detokenizer import Detokenizer
from ntx_gds.tokenizer.tokenizer import Tokenizer

_LINE_BREAK = "\n"


class LineLimitedText(Detokenizer):
    """Decodes an answer, and ends it as a stop string would once it reaches a limit.

    The text ends within a later line that has less than `min_indent` spaces and tabs, after those.
    Once `max_seconds` have passed since the first token, it ends with the next token that has a
    line break. A limit of 0 is off.
    """

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], min_indent: int, max_seconds: float
    ) -> None:
        super().__init__(tokenizer, stops)
        self.reached_limit = False
        self._max_seconds = max_seconds
        self._first_token_at: float | None = None
        self._short_indent = None
        if min_indent:
            self._short_indent = re.compile(rf"\n[ \t]{{0,{min_indent - 1}}}(?=[^ \t])")
        self._open_indent = ""  # This is the latest line with its break, while that is blank.

    @property
    def stop_string(self) -> str | None:
        return _LINE_BREAK if self.reached_limit else super().stop_string

    def push(self, token: int) -> str:
        now = time.monotonic()
        if self._first_token_at is None:
            self._first_token_at = now
        text = self._cut_at_short_indent(super().push(token))
        is_late = 0 < self._max_seconds < now - self._first_token_at
        if is_late and _LINE_BREAK in text and not self.stop_string:
            self.reached_limit = True
        return text

    def finish(self) -> str:
        if self.reached_limit:  # Any text that is held back comes after the end.
            return ""
        return self._cut_at_short_indent(super().finish())

    def _cut_at_short_indent(self, text: str) -> str:
        if self._short_indent is None:
            return text
        lines = self._open_indent + text
        match = self._short_indent.search(lines)
        if match:
            self.reached_limit = True
            return lines[len(self._open_indent) : match.end()]
        _, line_break, last_line = lines.rpartition(_LINE_BREAK)
        is_blank = line_break and not last_line.strip(" \t")
        self._open_indent = line_break + last_line if is_blank else ""
        return text

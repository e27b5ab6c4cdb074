"""This module tells whether a Markdown text, as far as it has come, ends inside code."""

_MIN_FENCE_LENGTH = 3


class CodeTracker:
    """Follows the fenced blocks and the spans between backticks, in text that comes in pieces."""

    def __init__(self) -> None:
        self._fence = ""  # This opened the block that the text is in.
        self._span = ""  # These backticks opened the span that the text is in.
        self._run_char = ""  # The text ends with a run of this character, a backtick or a tilde.
        self._run_length = 0
        self._run_starts_line = False
        self._line_is_blank = True
        self._line_opened_fence = False

    def push(self, text: str) -> None:
        for char in text:
            if char != self._run_char:
                self._end_run()
            if char in "`~":
                if not self._run_char:
                    self._run_starts_line = self._line_is_blank
                self._run_char = char
                self._run_length += 1
            if char == "\n":
                self._span = ""
                self._line_is_blank = True
                self._line_opened_fence = False
            elif not char.isspace():
                self._line_is_blank = False

    def is_in_block(self) -> bool:
        """Tells whether the next character, which must be no backtick or tilde, is fenced."""
        self._end_run()
        return bool(self._fence)

    def is_in_span(self) -> bool:
        """Tells whether the line has opened backticks, which it may yet fail to close."""
        self._end_run()
        return bool(self._span)

    def _end_run(self) -> None:
        run = self._run_char * self._run_length
        self._run_char = ""
        self._run_length = 0
        if self._fence:
            if run.startswith(self._fence) and (self._run_starts_line or self._line_opened_fence):
                self._fence = ""
        elif len(run) >= _MIN_FENCE_LENGTH and self._run_starts_line:
            self._fence = run
            self._line_opened_fence = True
        elif run == self._span:
            self._span = ""
        elif run.startswith("`") and not self._span:
            self._span = run

"""Runs `ntx-gds chat` in a pseudo-terminal, and reads its screen through a terminal emulator."""

import os
import sys
import time

import pexpect
import pyte

from tests.support.program import ROOT

_TIMEOUT_S = 120
# The line editor turns on bracketed paste while it waits for input.
_PROMPT_STARTS = "?2004h"
_PROMPT_ENDS = "?2004l"


class Terminal:
    """Drives one chat. Files in `folder` can hold its passes, as tests/support/gated.py says.

    `raw` is everything that the program wrote, escape sequences included.
    """

    def __init__(self, folder, *arguments, rows=24, columns=80, backend="cpu"):
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self.raw = ""
        self._stream = pyte.Stream(self.screen)

        environment = os.environ | {"TERM": "xterm-256color"}
        for name in ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR"):
            environment.pop(name, None)
        command = ["-m", "tests.support.gated", folder, "chat", "--backend", backend, *arguments]
        self.child = pexpect.spawn(
            sys.executable,
            [str(argument) for argument in command],
            cwd=ROOT,
            env=environment,
            dimensions=(rows, columns),
            encoding="utf-8",
        )
        # This lets the emulator answer the program's questions about the cursor.
        self.screen.write_process_input = self.child.send

    @property
    def cell_rows(self):
        """Lists the rows of the scrollback and then of the screen. Each maps a column to a cell."""
        visible = [self.screen.buffer[row] for row in range(self.screen.lines)]
        return list(self.screen.history.top) + visible

    @property
    def lines(self):
        """Lists the text of each of `cell_rows`."""
        lines = []
        for row in self.cell_rows:
            characters = [row[column].data for column in range(self.screen.columns)]
            lines.append("".join(characters).rstrip())
        return lines

    @property
    def text(self):
        return "\n".join(self.lines).rstrip()

    def wait(self, condition):
        """Reads the program's output until the condition holds."""
        deadline = time.monotonic() + _TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline, self.text
            try:
                data = self.child.read_nonblocking(size=1 << 16, timeout=0.1)
            except pexpect.TIMEOUT:
                continue
            except pexpect.EOF:
                raise AssertionError(f"the program ended:\n{self.text}") from None
            self.raw += data
            self._stream.feed(data)

    def wait_for(self, text):
        self.wait(lambda: text in self.text)

    def wait_for_prompt(self):
        self.wait(self._is_at_prompt)

    def enter(self, keys):
        """Types a line, and returns what is shown from it to the next prompt."""
        self.wait_for_prompt()
        start = len(self.text) - 1
        num_prompts = self.raw.count(_PROMPT_STARTS)
        self.child.send(keys + "\r")
        self.wait(lambda: self.raw.count(_PROMPT_STARTS) > num_prompts)
        self.wait_for_prompt()
        return self.text[start:-1].rstrip()

    def status(self):
        """Waits for the program to end, and returns its exit status."""
        self.child.expect(pexpect.EOF, timeout=_TIMEOUT_S)
        self.child.close()
        return self.child.exitstatus

    def _is_at_prompt(self):
        is_editing = self.raw.rfind(_PROMPT_STARTS) > self.raw.rfind(_PROMPT_ENDS)
        return is_editing and self.text.endswith("\n>")

"""Runs `ntx-gds chat` in a pseudo-terminal, and reads its screen through a terminal emulator."""

import os
import sys
import time

import pexpect
import pyte

from tests.support.program import ROOT


class Terminal:
    """Passes can be held through `folder`, as tests/support/gated.py says."""

    def __init__(self, folder, *arguments, rows=24, columns=80, backend="cpu"):
        self.screen, self.raw = pyte.HistoryScreen(columns, rows, history=10_000), ""
        self._stream = pyte.Stream(self.screen)
        command = ["-m", "tests.support.gated", folder, "chat", "--backend", backend, *arguments]
        ignored = ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR")
        env = {name: value for name, value in os.environ.items() if name not in ignored} | {
            "TERM": "xterm-256color"
        }
        self.child = pexpect.spawn(
            sys.executable,
            list(map(str, command)),
            cwd=ROOT,
            env=env,
            dimensions=(rows, columns),
            encoding="utf-8",
        )
        self.screen.write_process_input = self.child.send  # answers questions about the cursor

    @property
    def lines(self):
        """The scrollback, and then the screen."""
        rows = [
            *self.screen.history.top,
            *(self.screen.buffer[row] for row in range(self.screen.lines)),
        ]
        return [
            "".join(row[column].data for column in range(self.screen.columns)).rstrip()
            for row in rows
        ]

    @property
    def text(self):
        return "\n".join(self.lines).rstrip()

    def wait(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self.text
            try:
                data = self.child.read_nonblocking(1 << 16, 0.1)
            except pexpect.TIMEOUT:
                continue
            except pexpect.EOF:
                raise AssertionError(f"the program ended:\n{self.text}") from None
            self.raw += data
            self._stream.feed(data)

    def wait_for(self, text):
        self.wait(lambda: text in self.text)

    def wait_for_prompt(self):
        self.wait(
            lambda: (
                self.text.endswith("\n>") and self.raw.rfind("?2004h") > self.raw.rfind("?2004l")
            )
        )

    def enter(self, keys):
        """Types a line, and returns what is shown from it to the next prompt."""
        self.wait_for_prompt()
        start, prompts = (
            len(self.text) - 1,
            self.raw.count("?2004h"),
        )  # each prompt turns on bracketed paste
        self.child.send(keys + "\r")
        self.wait(lambda: self.raw.count("?2004h") > prompts)
        self.wait_for_prompt()
        return self.text[start:-1].rstrip()

    def status(self):
        self.child.expect(pexpect.EOF, timeout=120)
        self.child.close()
        return self.child.exitstatus

"""Everything that reaches the terminal passes through here, so that foreign text stays text."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from ntx_gds.report import Reporter

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_INTERVAL_S = 10


def printable(text: str) -> str:
    """Spells out control characters, except newline and tab, so that they cannot drive a terminal."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def console(*, stderr: bool = False) -> Console:
    """A console that interprets no markup. Pass foreign text through `printable` first."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_text(piece: str) -> None:
    """Part of an answer, at once. Only a terminal gets escapes for control characters."""
    sys.stdout.buffer.write((printable(piece) if sys.stdout.isatty() else piece).encode())
    sys.stdout.buffer.flush()


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False), flush=True)


def tell(message: str) -> None:
    """One line on stderr, never wrapped."""
    print(printable(message), file=sys.stderr, flush=True)


class TerminalReporter(Reporter):
    """Bars on a terminal; a line now and then in a log."""

    def note(self, message: str) -> None:
        tell(message)

    def warn(self, message: str) -> None:
        tell(f"warning: {message}")

    @contextmanager
    def progress(
        self, label: str, total: float | None, *, in_bytes: bool = False
    ) -> Iterator[Callable[[float], None]]:
        if not sys.stderr.isatty():
            yield _log_lines(label, total)
            return
        amounts = (
            (DownloadColumn(binary_units=True), TransferSpeedColumn())
            if in_bytes
            else (TaskProgressColumn(),)
        )
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            *amounts,
            TimeRemainingColumn(),
        )
        with Progress(
            *columns, console=console(stderr=True), transient=True, redirect_stdout=False
        ) as bar:
            task = bar.add_task(printable(label), total=total)
            yield lambda amount: bar.advance(task, amount)


def _log_lines(label: str, total: float | None) -> Callable[[float], None]:
    tell(f"{label}...")
    done, said_at = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, said_at
        done += amount
        if total and time.monotonic() - said_at > _LOG_INTERVAL_S:
            said_at = time.monotonic()
            tell(f"{label}: {done / total:.0%}")

    return advance

"""This module tracks the load's progress for /health, and shields requests from a broken log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ntx_gds.report import Reporter


@dataclass
class LoadStage:
    """Holds the progress of one stage of the load. `total` is None if it is not known."""

    label: str
    total: float | None
    done: float = 0.0

    @property
    def fraction(self) -> float | None:
        """Gives the progress from 0 to 1, or None without a total."""
        if not self.total:
            return None
        return min(self.done / self.total, 1.0)


class LoadReporter(Reporter):
    """Wraps the server's reporter, and keeps the latest stage of the load.

    Once `loaded` is set it shows no progress, or every prefill would draw a bar.
    """

    def __init__(self, inner: Reporter) -> None:
        self._inner = inner
        self.stage = LoadStage("Starting", total=None)
        self.loaded = False

    def note(self, message: str) -> None:
        with suppress(OSError):  # The log's reader has gone, or its disk is full.
            self._inner.note(message)

    def warn(self, message: str) -> None:
        with suppress(OSError):
            self._inner.warn(message)

    @contextmanager
    def progress(
        self, label: str, total: float | None, *, in_bytes: bool = False
    ) -> Iterator[Callable[[float], None]]:
        if self.loaded:
            yield lambda amount: None
            return
        stage = LoadStage(label, total)
        self.stage = stage
        with self._inner.progress(label, total, in_bytes=in_bytes) as advance_inner:

            def advance(amount: float) -> None:
                stage.done += amount
                advance_inner(amount)

            yield advance

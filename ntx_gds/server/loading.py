"""Keeps the progress of loading for /health, and keeps the log from harming requests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ntx_gds.report import Reporter


@dataclass
class Stage:
    label: str
    total: float | None
    done: float = 0.0

    @property
    def fraction(self) -> float | None:
        return min(self.done / self.total, 1.0) if self.total else None


class LoadReporter(Reporter):
    """Once loaded it shows no progress, or every prompt would draw a bar."""

    def __init__(self, inner: Reporter) -> None:
        self._inner = inner
        self.stage, self.loaded = Stage("Starting", None), False

    def note(self, message: str) -> None:
        with suppress(OSError):  # the log's reader has gone, or its disk is full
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
        self.stage = stage = Stage(label, total)
        with self._inner.progress(label, total, in_bytes=in_bytes) as shown:

            def advance(amount: float) -> None:
                stage.done += amount
                shown(amount)

            yield advance

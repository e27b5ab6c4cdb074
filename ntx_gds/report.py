"""Long-running code tells its caller what it is doing through a `Reporter`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Reporter:
    """Ignores every report. The command line has a subclass that writes to stderr."""

    def note(self, message: str) -> None:
        """Reports something that the user should know, such as a conversion that quantises."""

    def warn(self, message: str) -> None:
        """Reports that a slower fallback was taken, or that something is likely a mistake."""

    @contextmanager
    def progress(
        self, label: str, total: float | None, *, in_bytes: bool = False
    ) -> Iterator[Callable[[float], None]]:
        """Yields `advance(amount)`, which any thread may call. `total` is None if it is unknown."""
        yield lambda amount: None

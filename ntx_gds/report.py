"""How long-running code tells its caller what it is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Reporter:
    """Silent. The command line overrides it to write to stderr."""

    def note(self, message: str) -> None:
        """Something the user should know, such as a conversion that quantises."""

    def warn(self, message: str) -> None:
        """A slower fallback was taken, or something is likely to be a mistake."""

    @contextmanager
    def progress(
        self, label: str, total: float | None, *, in_bytes: bool = False
    ) -> Iterator[Callable[[float], None]]:
        """Yields `advance(amount)`, which any thread may call. A total of None is unknown."""
        yield lambda amount: None

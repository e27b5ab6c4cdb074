"""Long work on a request has yield points, at which the server can pause it or drop it.

Nothing can interrupt a Python thread from outside, and one that computes slows every other thread
through the GIL. Without a hook, as in every other command, a yield point does nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_hook = ContextVar[Callable[[], None] | None]("yield_hook", default=None)


def yield_point() -> None:
    """Calls this thread's hook, which may sleep or raise. Hold no lock while calling it."""
    hook = _hook.get()
    if hook:
        hook()


@contextmanager
def yield_hook(hook: Callable[[], None] | None) -> Iterator[None]:
    """Sets this thread's hook for the block."""
    token = _hook.set(hook)
    try:
        yield
    finally:
        _hook.reset(token)

"""Keeps a closed or full standard stream, or a low limit on open files, from crashing a command."""

import errno
import io
import os
import resource
import sys
from typing import Any, TextIO

from ntx_gds.errors import NtxError

# Under a lower limit, libraries fail in ways that hide the cause, or quietly do without a file.
MIN_OPEN_FILES = 64

_STDIN = 0
_STDOUT = 1
_STDERR = 2
_MIN_ADVISED_OPEN_FILES = 4096


class _Stdout(io.FileIO):
    """Tells a result that cannot be written from a failure of any other file."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EBADF):
                raise BrokenPipeError(errno.EPIPE, "stdout is closed") from None
            raise NtxError(
                f"cannot write to stdout: {error.strerror}. Make room, or send it somewhere else."
            ) from None


class _Stderr(io.FileIO):
    """Drops what cannot be written, so that a closed or full log never costs a result."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            raise  # The reader has had enough, as in `2>&1 | head`.
        except OSError:
            return len(data)


def guard_standard_streams() -> None:
    """Replaces `sys.stdout` and `sys.stderr`. Call it before any file is opened.

    `sys.stdin` stays None if it was closed.
    """
    # The next file to be opened would take a closed stream's number, and get its stray writes.
    # So /dev/null takes it. Opened the wrong way round, it fails as the closed stream would.
    _occupy_if_closed(_STDIN, os.O_WRONLY)
    _occupy_if_closed(_STDOUT, os.O_RDONLY)
    _occupy_if_closed(_STDERR, os.O_WRONLY)

    # A stream that the caller has replaced is the caller's business.
    if sys.stdout is sys.__stdout__:
        sys.stdout = _text_stream(_Stdout(_STDOUT, "w", closefd=False), like=sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _text_stream(_Stderr(_STDERR, "w", closefd=False), like=sys.stderr)


def is_stdout_closed() -> bool:
    """Tells whether the program was started without a stdout."""
    return sys.__stdout__ is None


def discard_unwritable_output() -> None:
    """Flushes what it can. Python would report any other output at exit, with status 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (OSError, NtxError):
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), stream.fileno())


def check_open_file_limit() -> None:
    if _open_file_limit() < MIN_OPEN_FILES:
        raise NtxError(describe_open_file_limit())


def ran_out_of_descriptors(error: BaseException | None) -> bool:
    """Tells whether the limit on open files caused the error, or one that led to it."""
    while error is not None:
        # The dynamic loader and C++ libraries give only the text, and no errno.
        text = str(error)
        if os.strerror(errno.EMFILE) in text and os.strerror(errno.ENFILE) not in text:
            return True
        error = error.__context__
    return False


def describe_open_file_limit() -> str:
    limit = _open_file_limit()
    advised_limit = max(_MIN_ADVISED_OPEN_FILES, 2 * limit)
    return (
        f"the limit of {limit} open files is too low. "
        f"Raise it with `ulimit -n {advised_limit}`, or with LimitNOFILE for a service."
    )


def _open_file_limit() -> int:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft_limit


def _occupy_if_closed(descriptor: int, flags: int) -> None:
    """Opens /dev/null at this number. Every lower number must be in use."""
    try:
        os.fstat(descriptor)
    except OSError:
        os.set_inheritable(os.open(os.devnull, flags), True)


def _text_stream(raw: io.FileIO, like: TextIO | None) -> TextIO:
    """Wraps the file as Python wrapped `like`, which is None for a stream that was closed."""
    is_unbuffered = getattr(like, "write_through", False)
    return io.TextIOWrapper(
        io.BufferedWriter(raw),
        encoding=like.encoding if like else "utf-8",
        errors="backslashreplace",
        line_buffering=like is None or bool(like.line_buffering) or is_unbuffered,
    )

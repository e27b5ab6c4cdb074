"""Reads what the user says, from a line editor or line by line from a pipe."""

import sys
from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from ntx_gds.cli.output import print_stderr
from ntx_gds.cli.text_input import MAX_TEXT_BYTES, MAX_TEXT_MIB
from ntx_gds.errors import NtxError


def typed_lines(commands: Iterable[str]) -> Iterator[str]:
    """Yields what the user enters, until Ctrl-D. Tab completes the given commands."""
    editor = _make_editor(commands)
    while True:
        try:
            text = editor.prompt(handle_sigint=False)
            yield replace_invalid_utf8(text)
        except KeyboardInterrupt:
            if not editor.default_buffer.text:
                print_stderr("Ctrl-D or /exit ends the chat.")
        except EOFError:
            return


def piped_lines() -> Iterator[str]:
    """Yields each line of stdin, without its line end."""
    if not sys.stdin:
        return
    while line := sys.stdin.buffer.readline(MAX_TEXT_BYTES + 1):
        if len(line) > MAX_TEXT_BYTES:
            raise NtxError(
                f"A line on stdin is longer than the limit of {MAX_TEXT_MIB} MiB. Use a part of it."
            )
        yield line.decode(errors="replace").rstrip("\r\n")


def replace_invalid_utf8(text: str) -> str:
    """Turns bytes that were not UTF-8 into U+FFFD, so that the text can be saved."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _make_editor(commands: Iterable[str]) -> PromptSession[str]:
    key_bindings = KeyBindings()

    @key_bindings.add("escape", "enter")  # Terminals send this for Alt-Enter.
    def insert_newline(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return PromptSession(
        [("bold", "> ")],
        key_bindings=key_bindings,
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        complete_style=CompleteStyle.READLINE_LIKE,
        output=create_output(always_prefer_tty=True),
    )

"""The user's messages: from a line editor, or one to a line from a pipe."""

import sys
from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from ntx_gds.cli.output import tell
from ntx_gds.cli.text_input import MAX_TEXT_BYTES
from ntx_gds.errors import NtxError


def typed_messages(commands: Iterable[str]) -> Iterator[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor = PromptSession[str](
        [("bold", "> ")],
        key_bindings=keys,
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        complete_style=CompleteStyle.READLINE_LIKE,
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            yield valid_text(editor.prompt(handle_sigint=False))
        except KeyboardInterrupt:
            if not editor.default_buffer.text:
                tell("Ctrl-D or /exit ends the chat.")
        except EOFError:
            return


def piped_messages() -> Iterator[str]:
    while sys.stdin and (line := sys.stdin.buffer.readline(MAX_TEXT_BYTES + 1)):
        if len(line) > MAX_TEXT_BYTES:
            raise NtxError(
                f"A line on stdin is longer than the limit of {MAX_TEXT_BYTES >> 20} MiB. Use a part of it."
            )
        yield line.decode(errors="replace").rstrip("\r\n")


def valid_text(text: str) -> str:
    """Bytes that were not UTF-8 become U+FFFD, so that the text can be saved."""
    return text.encode(errors="surrogateescape").decode(errors="replace")

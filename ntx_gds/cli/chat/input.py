"""Reads what the user types, through a line editor."""

from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from ntx_gds.cli.output import print_stderr
from ntx_gds.errors import NtxError
from ntx_gds.text_files import checked_text


def typed_lines(commands: Iterable[str]) -> Iterator[str]:
    """Yields what the user enters, until Ctrl-D. Tab completes the given commands."""
    editor = _make_editor(commands)
    while True:
        try:
            text = editor.prompt(handle_sigint=False)
            yield checked_text(text, "That line")
        except KeyboardInterrupt:
            if not editor.default_buffer.text:
                print_stderr("Ctrl-D or /exit ends the chat.")
        except NtxError as error:
            print_stderr(f"error: {error}")
        except EOFError:
            return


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

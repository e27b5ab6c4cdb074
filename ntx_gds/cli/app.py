"""The `ntx-gds` program picks a command, runs it, and turns its errors into exit statuses."""

import signal
import sys
from importlib import import_module
from typing import NoReturn

import typer

from ntx_gds.cli.output import print_stderr
from ntx_gds.errors import NtxError

# Each module defines `command`, which is a function or a typer.Typer of subcommands.
_COMMAND_MODULES = {
    "generate": "ntx_gds.cli.generate",
    "chat": "ntx_gds.cli.chat.command",
    "serve": "ntx_gds.cli.serve",
    "batch": "ntx_gds.cli.batch",
    "plan": "ntx_gds.cli.plan",
    "tokenize": "ntx_gds.cli.tokenize",
    "perplexity": "ntx_gds.cli.perplexity",
    "bench": "ntx_gds.cli.bench",
    "doctor": "ntx_gds.cli.doctor",
    "patch": "ntx_gds.cli.patch",
}
_SIGNAL_STATUS_BASE = 128  # A shell reports death by a signal as this plus the signal's number.


def main() -> None:
    """Runs the command that `sys.argv` names. An expected failure gets one line on stderr."""
    try:
        app = build_app(sys.argv[1:])
        app(prog_name="ntx-gds")
    except NtxError as error:
        _fail(str(error))
    except KeyboardInterrupt:
        sys.exit(_SIGNAL_STATUS_BASE + signal.SIGINT)
    except SystemExit as system_exit:
        # Typer silences a closed pipe, but exits as if the command had failed.
        if isinstance(system_exit.__context__, BrokenPipeError):
            sys.exit(_SIGNAL_STATUS_BASE + signal.SIGPIPE)
        raise
    except MemoryError:
        _fail("the machine ran out of memory. Lower --ram, --vram or -c, or close other programs.")
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def build_app(arguments: list[str]) -> typer.Typer:
    """Builds the program. If `arguments` name a command, it imports no other, to start quickly."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @app.callback()
    def root() -> None:
        """Run GGUF language models larger than VRAM and RAM on one NVIDIA GPU."""

    if arguments and arguments[0] in _COMMAND_MODULES:
        names = [arguments[0]]
    else:
        names = list(_COMMAND_MODULES)
    for name in names:
        command = import_module(_COMMAND_MODULES[name]).command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def _fail(message: str) -> NoReturn:
    print_stderr(f"error: {message}")
    sys.exit(1)

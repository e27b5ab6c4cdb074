"""The `ntx-gds` program: its commands, and how it ends."""

import signal
import sys
from importlib import import_module

import typer

from ntx_gds.cli.output import tell
from ntx_gds.errors import NtxError

# Each is a module here that defines `command`: a function, or a typer.Typer of subcommands.
_COMMANDS = (
    "generate",
    "chat",
    "serve",
    "batch",
    "plan",
    "tokenize",
    "perplexity",
    "bench",
    "doctor",
    "patch",
)


def _build(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @app.callback()
    def root() -> None:
        """Run GGUF language models larger than VRAM and RAM on one NVIDIA GPU."""

    # Importing only the command that was asked for keeps start-up short.
    for name in [name for name in _COMMANDS if [name] == arguments[:1]] or _COMMANDS:
        module = "chat.command" if name == "chat" else name
        command = import_module(f"ntx_gds.cli.{module}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    try:
        _build(sys.argv[1:])(prog_name="ntx-gds")
    except NtxError as error:
        tell(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except SystemExit as ending:
        if isinstance(
            ending.__context__, BrokenPipeError
        ):  # typer has silenced it, but calls it a failure
            sys.exit(128 + signal.SIGPIPE)
        raise
    except MemoryError:
        tell(
            "error: the machine ran out of memory. Lower --ram, --vram or -c, or close other programs."
        )
        sys.exit(1)
    except OSError as error:
        tell(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(1)

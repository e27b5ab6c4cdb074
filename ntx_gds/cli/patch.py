"""`ntx-gds patch`: reversible changes to the NVIDIA driver and its settings."""

import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from ntx_gds.cli.options import Json
from ntx_gds.cli.output import TerminalReporter, console, print_json, printable, tell
from ntx_gds.errors import NtxError
from ntx_gds.system.patching import actions
from ntx_gds.system.patching.machine import Machine
from ntx_gds.system.patching.plan import Plan
from ntx_gds.system.patching.recipe import Recipe, find_recipe
from ntx_gds.system.patching.status import statuses

command = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Apply and revert changes to the NVIDIA driver. None is shown to give cuFile DMA on GeForce.",
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="A recipe that `status` lists.", show_default=False)]
Root = Annotated[Path, typer.Option("--root", metavar="DIR", help="Work on the system in DIR, chrooted to it.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")]


@command.command()
def status(as_json: Json = False, root: Root = Path("/")) -> None:
    """List every recipe with its state on this machine."""
    found = statuses(Machine(root))
    if as_json:
        print_json({"recipes": [asdict(recipe) for recipe in found]})
        return
    out = console()
    for recipe in found:
        out.print(f"{recipe.name}: {recipe.state}{', reboot pending' if recipe.reboot_pending else ''}", style="bold")
        out.print(printable(f"{recipe.detail}\n{recipe.purpose}\nFor: {recipe.versions}\n"), soft_wrap=True)


@command.command()
def apply(name: Name, yes: Yes = False, dry_run: DryRun = False, as_json: Json = False, root: Root = Path("/")) -> None:
    """Show a recipe's diff, risk and recovery, ask, and apply it. It never reboots or loads a module."""
    recipe = find_recipe(name)

    def confirm(plan: Plan) -> bool:
        _show([recipe.purpose, *_describe(plan), f"Risk: {recipe.risk}", _recovery(recipe, plan)], as_json)
        return yes or dry_run or _ask(f"Apply {name}?")

    _finish(name, actions.apply(Machine(root), recipe, confirm, TerminalReporter(), dry_run=dry_run), as_json)


@command.command()
def revert(
    name: Name, yes: Yes = False, dry_run: DryRun = False, as_json: Json = False, root: Root = Path("/")
) -> None:
    """Put back the files that a recipe changed, unless someone has edited them since."""

    def confirm(plan: Plan) -> bool:
        _show(_describe(plan), as_json)
        return yes or dry_run or _ask(f"Revert {name}?")

    _finish(name, actions.revert(Machine(root), name, confirm, TerminalReporter(), dry_run=dry_run), as_json)


def _describe(plan: Plan) -> list[str]:
    steps = "\n".join(f"{number}. {step}" for number, step in enumerate(plan.steps(), 1))
    warnings = [f"Warning: {warning}" for warning in plan.warnings]
    return [plan.diff().rstrip("\n"), f"Steps:\n{steps}" if steps else "Only the journal will change.", *warnings]


def _recovery(recipe: Recipe, plan: Plan) -> str:
    # Spelled out, because root's PATH on a text console will not include this virtual environment.
    names = {"ntx_gds": f"{shlex.quote(sys.executable)} -m ntx_gds"}
    if plan.driver:
        names |= {"driver": str(plan.driver), "override": plan.driver.override}
    return f"Recovery from a text console (keep a copy off this screen):\n{Template(recipe.recovery).substitute(names)}"


def _show(paragraphs: list[str], as_json: bool) -> None:
    text = "\n\n".join(filter(None, paragraphs)) + "\n"
    print(printable(text), file=sys.stderr if as_json else sys.stdout, flush=True)


def _ask(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.buffer.readline() if sys.stdin else b""
    if answer.strip().lower() in (b"y", b"yes"):
        return True
    if not answer:
        tell("")
    raise NtxError("That was not confirmed, so nothing was changed. Answer y, or pass --yes.")


def _finish(name: str, outcome: actions.Outcome, as_json: bool) -> None:
    if as_json:
        print_json({"name": name, **asdict(outcome)})
    else:
        print(printable(outcome.detail))

"""Loads the recipes in patches/, whose README describes the fields."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from ntx_gds import paths
from ntx_gds.errors import NtxError


@dataclass(frozen=True)
class Site:
    """A place in a function: `text` replaces the group named `at` of the pattern `find`."""

    find: str
    text: str


@dataclass(frozen=True)
class SourcePatch:
    file: str
    function: str
    min_kernel: tuple[int, int]
    branches: tuple[int, int]
    fixed: str
    sites: tuple[Site, ...]


@dataclass(frozen=True)
class Settings:
    min_branch: int
    registry: dict[str, str]
    registry_before_hopper: dict[str, str]
    cufile_switches: tuple[str, ...]


@dataclass(frozen=True)
class Recipe:
    name: str
    purpose: str
    versions: str
    risk: str
    recovery: str
    change: SourcePatch | Settings


def all_recipes() -> list[Recipe]:
    return [_load(path) for path in sorted(paths.shipped("patches").glob("*.toml"))]


def find_recipe(name: str) -> Recipe:
    recipes = {recipe.name: recipe for recipe in all_recipes()}
    if name not in recipes:
        raise NtxError(f"There is no recipe called {name!r}. Choose from {', '.join(recipes)}.")
    return recipes[name]


def module_tag(name: str) -> str:
    """The `modinfo` field that marks a module built with a source patch."""
    return "ntx_gds_" + name.replace("-", "_")


def _load(path: Path) -> Recipe:
    raw = tomllib.loads(path.read_text(encoding="utf-8"))
    change: SourcePatch | Settings
    if part := raw.get("source"):
        sites = tuple(Site(**site) for site in part["sites"])
        ranges = tuple(part["min_kernel"]), tuple(part["branches"])
        change = SourcePatch(part["file"], part["function"], *ranges, part["fixed"], sites)
    else:
        part = raw["settings"]
        switches = tuple(part["cufile_switches"])
        change = Settings(part["min_branch"], part["registry"], part["registry_before_hopper"], switches)
    return Recipe(path.stem, raw["purpose"], raw["versions"], raw["risk"], raw["recovery"].rstrip(), change)

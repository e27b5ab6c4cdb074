"""Loads the recipes in patches/, whose README describes the fields."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ntx_gds import paths
from ntx_gds.errors import NtxError


@dataclass(frozen=True)
class Site:
    """Describes a place in a function: `text` replaces the group `at` of the pattern `find`."""

    find: str
    text: str


@dataclass(frozen=True)
class SourcePatch:
    """Describes a change to one function in the driver's source."""

    file: str
    function: str
    min_kernel: tuple[int, int]  # (major, minor)
    branches: tuple[int, int]  # the first and last driver branch whose source is known
    fixed: str  # a pattern that matches source which already has the fix
    sites: tuple[Site, ...]


@dataclass(frozen=True)
class Settings:
    """Lists the driver's registry keys and the cufile.json switches that P2PDMA needs."""

    min_branch: int
    registry: dict[str, int]
    registry_before_hopper: dict[str, int]
    cufile_switches: tuple[str, ...]


@dataclass(frozen=True)
class Recipe:
    """Holds a change and the texts that explain it to the user."""

    name: str
    purpose: str
    versions: str
    risk: str
    recovery: str
    change: SourcePatch | Settings


def all_recipes() -> list[Recipe]:
    return [_load(path) for path in sorted(paths.shipped_dir("patches").glob("*.toml"))]


def find_recipe(name: str) -> Recipe:
    """Returns the recipe of that name, or raises an NtxError that lists the valid names."""
    recipes = {recipe.name: recipe for recipe in all_recipes()}
    if name not in recipes:
        raise NtxError(f"There is no recipe called {name!r}. Choose from {', '.join(recipes)}.")
    return recipes[name]


def module_tag(recipe_name: str) -> str:
    """Returns the `modinfo` field that marks a module as built with a source patch."""
    return "ntx_gds_" + recipe_name.replace("-", "_")


def _load(path: Path) -> Recipe:
    document = tomllib.loads(path.read_text(encoding="utf-8"))
    change: SourcePatch | Settings
    if document.get("source"):
        change = _source_patch(document["source"])
    else:
        change = _settings(document["settings"])
    return Recipe(
        name=path.stem,
        purpose=document["purpose"],
        versions=document["versions"],
        risk=document["risk"],
        recovery=document["recovery"].rstrip(),
        change=change,
    )


def _source_patch(table: dict[str, Any]) -> SourcePatch:
    return SourcePatch(
        file=table["file"],
        function=table["function"],
        min_kernel=tuple(table["min_kernel"]),
        branches=tuple(table["branches"]),
        fixed=table["fixed"],
        sites=tuple(Site(**site) for site in table["sites"]),
    )


def _settings(table: dict[str, Any]) -> Settings:
    return Settings(
        min_branch=table["min_branch"],
        registry=table["registry"],
        registry_before_hopper=table["registry_before_hopper"],
        cufile_switches=tuple(table["cufile_switches"]),
    )

"""Makes small random models in transformers, and converts them with llama.cpp's converter.

Each module of `recipes` describes the models of one family, in a dict called MODELS. A converted
file stays in the user's cache until its recipe changes, so running it later needs no PyTorch.
"""

import hashlib
import importlib
import inspect
import pkgutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from ntx_gds.hub.cache import conversion_lock
from ntx_gds.paths import cache_dir
from ntx_gds.report import Reporter
from tests.support.converted import recipes
from tests.support.converted.converter import convert
from tests.support.converted.recipe import Recipe

_MODULES = [
    importlib.import_module(f"{recipes.__name__}.{module.name}")
    for module in pkgutil.iter_modules(recipes.__path__)
]
_MODULE_OF = {name: module for module in _MODULES for name in module.MODELS}

RECIPES = {name: module.MODELS[name] for name, module in _MODULE_OF.items()}
# These also go through the tests of tiers, trees and preemption.
MAIN_MODELS = [name for name, recipe in RECIPES.items() if not recipe.is_variant]


def recipe_version(name):
    """Returns a digest of the recipe's source, and of the other recipes' that it borrows from."""
    own_module = _MODULE_OF[name]
    imported_from = {inspect.getmodule(value) for value in vars(own_module).values()}
    lenders = [module for module in _MODULES if module in imported_from - {own_module}]
    modules = [own_module, sys.modules[Recipe.__module__], *lenders]
    sources = "".join(map(inspect.getsource, modules))
    return hashlib.sha256(sources.encode()).hexdigest()[:12]


def converted_file(name, *, steady=False):
    """Returns the path of one of the RECIPES' models, or of its steady form."""
    recipe = RECIPES[name]
    folder = name
    if steady and recipe.steady:
        recipe = replace(recipe, config=recipe.config | recipe.steady)
        folder = f"{name}-steady"

    out = cache_dir() / "test-models" / folder / f"{recipe_version(name)}.gguf"
    with conversion_lock(out, Reporter()) as is_needed:
        if is_needed:
            with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
                checkpoint = Path(scratch, "checkpoint")
                partial = Path(scratch, "model.gguf")
                recipe.save(checkpoint)
                convert(checkpoint, partial, *recipe.flags)
                partial.replace(out)
    return out

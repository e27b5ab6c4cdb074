"""These fixtures write each architecture's small model once, when a test first asks for it."""

from functools import cache

import pytest

from tests.support.architectures import SHAPES, steady, write
from tests.support.converted import MAIN_MODELS, RECIPES, converted_file
from tests.support.tiny import write_tiny

# Every layer of this Mistral has a sliding window, which is shorter than the tests' prompts.
WINDOWED = "mistral-window"
# There is a model of each architecture. One that needs llama.cpp's converter makes a test slow.
ARCHITECTURES = [
    *SHAPES,
    WINDOWED,
    *(pytest.param(name, marks=pytest.mark.slow) for name in MAIN_MODELS),
]
MTP_ARCHITECTURES = [
    *(name for name, shape in SHAPES.items() if shape.with_mtp),
    *(pytest.param(name, marks=pytest.mark.slow) for name in MAIN_MODELS if RECIPES[name].has_mtp),
]


def _write_windowed(folder):
    metadata = {"llama.attention.sliding_window": 21}
    return write_tiny(folder / f"{WINDOWED}.gguf", n_embd=128, n_ff=256, metadata=metadata)


@pytest.fixture(scope="session")
def file_of(tmp_path_factory):
    """Returns a function from a name in VARIANTS or ARCHITECTURES to that model's path."""
    folder = tmp_path_factory.mktemp("architectures")

    @cache
    def file(name):
        if name == WINDOWED:
            return _write_windowed(folder)
        return converted_file(name) if name in RECIPES else write(folder, name)

    return file


@pytest.fixture(scope="session")
def steady_file_of(tmp_path_factory):
    """Returns a function from a name in ARCHITECTURES to the path of its `steady` variant."""
    folder = tmp_path_factory.mktemp("steady")

    @cache
    def steady_file(name):
        if name == WINDOWED:
            return _write_windowed(folder)
        if name in RECIPES:
            return converted_file(name, steady=True)
        return write_tiny(folder / f"{name}.gguf", steady(name))

    return steady_file

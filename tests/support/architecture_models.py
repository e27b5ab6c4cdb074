"""These fixtures write each architecture's small model once, when a test first asks for it."""

from functools import cache

import pytest

from tests.support.architectures import steady, write
from tests.support.tiny import write_tiny


@pytest.fixture(scope="session")
def file_of(tmp_path_factory):
    """Returns a function from a name in VARIANTS to that model's path."""
    folder = tmp_path_factory.mktemp("architectures")
    return cache(lambda name: write(folder, name))


@pytest.fixture(scope="session")
def steady_file_of(tmp_path_factory):
    """Returns a function from a name in SHAPES to the path of its `steady` variant."""
    folder = tmp_path_factory.mktemp("steady")
    return cache(lambda name: write_tiny(folder / f"{name}.gguf", steady(name)))

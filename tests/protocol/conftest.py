from functools import cache

import pytest

from tests.support.chat_models import FAMILIES, Model, write_family


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives a function that returns the model of a family, by its name in FAMILIES."""
    folder = tmp_path_factory.mktemp("families")

    @cache
    def load(name):
        return Model(write_family(folder / f"{name}.gguf", *FAMILIES[name]))

    return load


@pytest.fixture
def plain(family):
    return family("plain")


@pytest.fixture
def templated(tmp_path):
    """Gives a function that makes a model with a test's own chat template."""

    def make(template, **metadata):
        return Model(write_family(tmp_path / "own.gguf", template, metadata=metadata))

    return make

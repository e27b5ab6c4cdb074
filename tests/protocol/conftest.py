from functools import cache

import pytest

from tests.support.chat_models import FAMILIES, Model, write_family


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return cache(lambda name: Model(write_family(folder / f"{name}.gguf", *FAMILIES[name])))


@pytest.fixture
def plain(family):
    return family("plain")


@pytest.fixture
def templated(tmp_path):
    return lambda template, **metadata: Model(
        write_family(tmp_path / "own.gguf", template, metadata=metadata)
    )

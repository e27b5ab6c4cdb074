import pytest

from tests.support.tiny import write_tiny


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("jobs") / "tiny.gguf", layers=2)


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """This model has the name, header and size of `model`, but other weights."""
    return write_tiny(tmp_path_factory.mktemp("jobs") / "tiny.gguf", layers=2, seed=1)

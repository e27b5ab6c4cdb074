import pytest

from tests.support.chat_models import Model, write_family
from tests.support.responses_api import REASONER


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("responses") / "reasoner.gguf"
    return Model(write_family(path, *REASONER))

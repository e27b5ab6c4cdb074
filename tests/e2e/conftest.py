"""`batch`, the Python API, `serve` and `chat`, from end to end on each backend."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.answers import Reference
from tests.support.backends import load, make_backend
from tests.support.tiny import SPECIALS, VOCAB, write_tiny


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "cuda":
        with make_backend("gpu"):  # skips without one
            pass
    return request.param


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """It never ends an answer."""
    bias = np.where(np.arange(VOCAB) < VOCAB - len(SPECIALS), 0.0, -99.0)
    path = tmp_path_factory.mktemp("model") / "tiny.gguf"
    return write_tiny(path, layers=2, types=Type.F16, extra={"output.bias": bias})


@pytest.fixture(scope="module")
def reference(model):
    with load(model, context=1024) as runner:
        yield Reference(runner)

"""Provides the fixtures for running `batch`, `serve`, `chat` and `LLM` on each backend."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.answers import Reference
from tests.support.backends import load, make_backend
from tests.support.tiny import SPECIALS, VOCAB, write_tiny


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """Returns a value for `--backend`."""
    if request.param == "cuda":
        with make_backend("gpu"):  # This skips the test if there is no GPU.
            pass
    return request.param


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Returns a model that never samples a special token, and so never ends an answer."""
    logit_bias = np.zeros(VOCAB)
    logit_bias[-len(SPECIALS) :] = -99.0
    path = tmp_path_factory.mktemp("model") / "tiny.gguf"
    return write_tiny(path, layers=2, types=Type.F16, extra={"output.bias": logit_bias})


@pytest.fixture(scope="module")
def reference(model):
    """Yields a checker of that model's answers, on the CPU backend."""
    with load(model, context=1024) as runner:
        yield Reference(runner)

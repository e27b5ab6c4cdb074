"""Provides a narrow FP16 model as a fixture, for tests that run many passes."""

import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.tiny import write_tiny

# Tests pass these keywords to `write_tiny` to make variants of the model.
SIZES = {"n_embd": 64, "heads": 2, "kv_heads": 1, "head_dim": 64, "n_ff": 256, "types": Type.F16}


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Returns a 3-layer model of those sizes."""
    path = tmp_path_factory.mktemp("small") / "small.gguf"
    return write_tiny(path, layers=3, **SIZES)

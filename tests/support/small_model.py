import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.tiny import write_tiny

SIZES = {"n_embd": 64, "heads": 2, "kv_heads": 1, "head_dim": 64, "n_ff": 256, "types": Type.F16}


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("small") / "small.gguf", layers=3, **SIZES)

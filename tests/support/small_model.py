import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.tiny import write_tiny

SIZES = {"width": 64, "heads": 2, "kv_heads": 1, "head_size": 64, "ffn": 256, "types": Type.F16}


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("small") / "small.gguf", layers=3, **SIZES)

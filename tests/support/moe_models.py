import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.tiny import write_tiny

LAYERS, EXPERTS, USED = 4, 12, 3


def types(name):
    """Two sizes of expert, with slices that start at odd offsets."""
    return Type.Q5_0 if name.startswith(("blk.1.ffn_down", "blk.2.ffn_down")) else Type.Q8_0


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixture") / "mixture.gguf"
    sizes = {"layers": LAYERS, "experts": EXPERTS, "experts_used": USED, "ffn": 96}
    return write_tiny(path, arch="qwen3moe", types=types, shards=3, tied=True, **sizes)

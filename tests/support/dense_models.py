import zlib

import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.tiny import write_tiny

MIX = [Type.Q4_K, Type.Q6_K, Type.Q8_0, Type.Q5_0, Type.F16, Type.Q4_1]


def mixed(name):
    return MIX[zlib.crc32(name.encode()) % len(MIX)]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Types differ by layer, and between gate and up."""
    return write_tiny(tmp_path_factory.mktemp("tiny") / "tiny.gguf", layers=8, types=mixed)


@pytest.fixture(scope="session")
def larger(tmp_path_factory):
    """Its units are larger than a GPU's allocation granule."""
    path = tmp_path_factory.mktemp("larger") / "larger.gguf"
    return write_tiny(
        path,
        layers=12,
        n_embd=512,
        n_ff=2048,
        shards=2,
        types=lambda n: Type.Q6_K if "v." in n else Type.Q8_0,
    )

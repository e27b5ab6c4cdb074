import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.tiny import write_tiny


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`close` is the target without its last layer, so it often agrees. `useless` shares only the vocabulary."""
    folder = tmp_path_factory.mktemp("drafts")
    sizes = {
        "n_embd": 64,
        "heads": 2,
        "kv_heads": 1,
        "head_dim": 64,
        "n_ff": 256,
        "types": Type.F16,
    }
    return {
        "target": write_tiny(folder / "target.gguf", layers=6, **sizes),
        "close": write_tiny(folder / "close.gguf", layers=5, **sizes),
        "useless": write_tiny(folder / "useless.gguf", layers=1, **sizes, seed=1),
    }

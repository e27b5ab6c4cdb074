"""This fixture writes a tiny target model and two draft models for it."""

import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.tiny import write_tiny

_SIZES = {"n_embd": 64, "heads": 2, "kv_heads": 1, "head_dim": 64, "n_ff": 256, "types": Type.F16}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the paths of `target`, `close` and `useless`.

    `close` is the target without its last layer, so it often agrees with the target. `useless`
    shares only the vocabulary.
    """
    folder = tmp_path_factory.mktemp("drafts")
    return {
        "target": write_tiny(folder / "target.gguf", layers=6, **_SIZES),
        "close": write_tiny(folder / "close.gguf", layers=5, **_SIZES),
        "useless": write_tiny(folder / "useless.gguf", layers=1, seed=1, **_SIZES),
    }

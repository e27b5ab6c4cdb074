"""A stack lays out all its experts at once, and agrees with the unit of each."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.modelfile.gguf_file import TensorInfo
from ntx_gds.weights.experts.layer import ExpertStack

COLUMNS = 24


@pytest.mark.parametrize("names", [("gate", "up", "down"), ("gate_up", "down")])
def test_the_layout_equals_the_units(names):
    rng = np.random.default_rng(0)
    extent_counts = set()
    for _ in range(100):
        n_expert = int(rng.integers(1, 9))
        shards = {Path(name): SimpleNamespace(size=0) for name in "ab"[: rng.integers(1, 3)]}
        tensors = dict.fromkeys(names)
        for name in rng.permutation(names):
            path = rng.choice(list(shards))
            shape = (n_expert, 2 * int(rng.integers(1, 50)), COLUMNS)
            offset = shards[path].size + 32 * int(rng.integers(0, 100))
            nbytes = 4 * int(np.prod(shape))
            tensors[name] = TensorInfo(
                name=name, shape=shape, type=Type.F32, path=path, offset=offset, nbytes=nbytes
            )
            shards[path].size = offset + nbytes

        stack = ExpertStack("blk.0", tensors, shards)
        for expert in range(n_expert):
            unit = stack.unit(expert)
            addresses = [matrix.address for matrix in stack.matrices(expert)]
            assert stack.layout.extents[expert] == unit.extents
            assert stack.layout.unit_bytes[expert] == unit.nbytes
            assert stack.layout.matrix_offsets[expert].tolist() == addresses
            extent_counts.add(len(unit.extents))
    assert extent_counts == set(range(1, len(names) + 1))

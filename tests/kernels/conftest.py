import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.core import Linear
from ntx_gds.backend.tensor import Tensor
from tests.support.backends import GPU, make_backend
from tools.synthetic.blocks import random_blocks


class Bench:
    """A backend and its ops, with shorthand for putting values there."""

    def __init__(self, backend, dims, rows):
        self.backend, self.ops, self.rng = (
            backend,
            backend.make_ops(dims, rows),
            np.random.default_rng(0),
        )

    def put(self, values, kind=None, shape=None):
        kind = (
            {"f": Type.F32, "i": Type.I32, "u": Type.I8}[values.dtype.kind]
            if kind is None
            else kind
        )
        values = values.astype({"f": np.float32, "i": np.int32, "u": np.uint8}[values.dtype.kind])
        memory = self.backend.alloc(values.nbytes + 16)
        tensor = Tensor(
            memory.address + 16, shape or values.shape, kind
        )  # no better aligned than a file promises
        if values.size:
            self.backend.from_host(values, tensor)
        return tensor

    def normal(self, *shape, mean=0.0, std=1.0):
        return self.put(self.rng.normal(mean, std, shape))

    def poison(self, *shape):
        return self.put(np.full(shape, np.nan))

    def layer(self, kind, rows, columns, extras=False):
        weight = self.put(
            random_blocks(kind, rows, columns, self.rng, columns**-0.5), kind, (rows, columns)
        )
        return (
            Linear(weight, self.normal(rows), self.put(np.array([0.75])))
            if extras
            else Linear(weight)
        )

    def get(self, tensor):
        return self.backend.to_host(tensor)


@pytest.fixture(scope="module", params=["emulated", GPU])
def kernels(request):
    with make_backend(request.param) as backend:
        yield backend


@pytest.fixture
def both(kernels):
    """Runs `case(bench)` on the kernels and on NumPy, with the same random values, and returns both results."""

    def run(case, dims, rows):
        with kernels.scope(), make_backend("cpu") as reference:
            return case(Bench(kernels, dims, rows)), case(Bench(reference, dims, rows))

    return run

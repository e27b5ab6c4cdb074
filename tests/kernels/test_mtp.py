import numpy as np
import pytest

from ntx_gds.backend.cuda.ops.mtp import rms_norm
from ntx_gds.backend.ops.core import Dims
from tests.support.backends import error

DIMS = Dims(256, 2, 1, 32, 0, 8, 1e-2, rope_neox=True)


def compiled(limits):
    yield from map(rms_norm, (2048, 7168))


@pytest.mark.parametrize("n_embd", [96, 2048, 7168])
def test_norm_fills_its_columns_alone_or_works_in_place(both, n_embd):
    def case(b):
        x = b.put(b.rng.normal(size=(3, n_embd)) * [[0.1], [1], [1e6]])
        weight, out = b.normal(n_embd, mean=1), b.poison(3, 3 * n_embd)
        b.ops.norm(x, weight, out, n_embd)
        b.ops.norm(x, weight, x)
        before, normed, after = np.split(b.get(out), 3, axis=1)
        assert np.isnan([before, after]).all() and np.array_equal(normed, b.get(x))
        return normed

    assert error(*both(case, DIMS, 8)) < 1e-5

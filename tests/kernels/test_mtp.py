"""The norm of an MTP layer equals NumPy's."""

import numpy as np
import pytest

from ntx_gds.backend.ops.core import Dims
from tests.support.backends import max_relative_error

DIMS = Dims(
    n_embd=256, n_head=2, n_head_kv=1, head_dim=32, n_ff=0, vocab_size=8, eps=1e-2, rope_neox=True
)


def test_rows_take_several_weights_in_turn(both):
    def case(bench):
        x = bench.normal(8, 96)
        bench.ops.rms_norm(x, bench.normal(4 * 96, mean=1), x)
        return bench.get(x)

    assert max_relative_error(*both(case, DIMS, 8)) < 1e-5


@pytest.mark.parametrize("n_embd", [96, 2048, 7168])
def test_norm_writes_only_its_columns_and_works_in_place(both, n_embd):
    def case(bench):
        x = bench.put(bench.rng.normal(size=(3, n_embd)) * [[0.1], [1], [1e6]])
        weight = bench.normal(n_embd, mean=1)
        out = bench.poison(3, 3 * n_embd)
        bench.ops.rms_norm(x, weight, out, column=n_embd)
        bench.ops.rms_norm(x, weight, x)

        before, normed, after = np.split(bench.get(out), 3, axis=1)
        assert np.isnan([before, after]).all()
        assert np.array_equal(normed, bench.get(x))
        return normed

    assert max_relative_error(*both(case, DIMS, 8)) < 1e-5

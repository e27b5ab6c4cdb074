"""The norms, the embeddings' scale and the soft cap equal NumPy, also on Gemma's outliers."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.activation import GEGLU
from ntx_gds.backend.ops.core import Dims, Linear
from ntx_gds.backend.ops.rowwise import PostNorm
from tests.support.backends import max_relative_error

DIMS = Dims(
    n_embd=256, n_head=2, n_head_kv=1, head_dim=32, n_ff=96, vocab_size=8, eps=1e-2, rope_neox=True
)


@pytest.mark.parametrize(("n_embd", "num_branches"), [(96, 1), (2816, 2), (5376, 1), (4128, 2)])
def test_add_normed(both, n_embd, num_branches):
    def case(bench):
        outputs = [bench.normal(2, n_embd, std=std) for std in (0.1, 1e6)[:num_branches]]
        norm = PostNorm(bench.normal(n_embd, mean=1))
        if num_branches > 1:
            weights = tuple(bench.normal(n_embd, std=0.1) for _ in outputs)
            norm = norm._replace(branch_weights=weights, stream_scale=bench.put(np.array([0.4])))
        x = bench.normal(2, n_embd)
        bench.ops.add_normed(outputs, norm, x)
        assert not any(bench.get(output).any() for output in outputs)
        return bench.get(x)

    assert max_relative_error(*both(case, DIMS, 2)) < 1e-5


@pytest.mark.parametrize("num_branches", [0, 2])
def test_start_stream(both, num_branches):
    def case(bench):
        outputs = [bench.poison(12, 96) for _ in range(num_branches)]
        x = bench.normal(12, 96)
        bench.ops.start_stream(x.rows(0, 11), 9.5, [output.rows(0, 11) for output in outputs])
        for output in outputs:
            assert not bench.get(output)[:11].any() and np.isnan(bench.get(output)[11]).all()
        return bench.get(x)

    assert np.array_equal(*both(case, DIMS, 12))


def test_soft_cap_keeps_the_signs_of_damage(both):
    def case(bench):
        values = bench.rng.normal(0, 40, (3, 301))
        values[0, :4] = (np.inf, -np.inf, np.nan, 1e30)
        logits = bench.put(values)
        bench.ops.soft_cap(logits, 30.0)
        return bench.get(logits)

    actual, expected = both(case, DIMS, 3)
    np.testing.assert_array_equal(expected[0, :4], (np.inf, -np.inf, np.nan, 30))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("num_rows", [1, 5, 70])
def test_outliers_far_beyond_fp16_neither_overflow_nor_drown_the_rest(both, num_rows):
    """One channel of the stream is huge and has a small norm weight, as in trained Gemmas.

    Some hidden values are huge too. Half of the outputs read none of those, and are checked apart.
    """

    def case(bench):
        stream = bench.rng.normal(0, 100, (num_rows, DIMS.n_embd))
        stream[:, 7] = 8e5
        norm = bench.rng.normal(500, 50, DIMS.n_embd)
        norm[7] = 0.1
        bias = np.zeros(DIMS.n_ff)
        bias[:8] = 3e3
        gate, up = (
            bench.layer(Type.Q8_0, DIMS.n_ff, DIMS.n_embd)._replace(bias=bench.put(bias))
            for _ in range(2)
        )
        down = bench.rng.normal(0, 0.1, (DIMS.n_embd, DIMS.n_ff))
        down[128:, :32] = 0
        layers = [gate, up, Linear(bench.put(down))]
        out = bench.put(np.zeros_like(stream))
        bench.ops.feed_forward(bench.put(stream), bench.put(norm), *layers, out, GEGLU)
        return bench.get(out)

    actual, expected = both(case, replace(DIMS, eps=1e-6), num_rows)
    assert np.abs(expected).max() > 1e5
    assert max_relative_error(actual[:, :128], expected[:, :128]) < 3e-3
    assert max_relative_error(actual[:, 128:], expected[:, 128:]) < 3e-3


def test_a_norms_rows_take_several_weights_in_turn(both):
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

"""Row copies, the upload kernel, requantisation and top-k logits equal NumPy's."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize

from ntx_gds.backend.cuda.launch.core import UPLOAD, UPLOAD_BLOCKS
from ntx_gds.backend.ops.core import Dims
from ntx_gds.backend.tensor import Tensor, bytes_of
from tests.kernels.bench import type_name
from tests.support.backends import max_relative_error

DIMS = Dims(
    n_embd=64,
    n_head=1,
    n_head_kv=1,
    head_dim=64,
    n_ff=64,
    vocab_size=300,
    eps=1e-5,
    rope_neox=False,
)


def test_copy_rows(both):
    def case(bench):
        source = bench.normal(9, 1028)
        gathered = bench.poison(3, 1028)
        scattered = bench.normal(9, 1028)
        bench.ops.copy_rows(source, bench.put(np.array([8, 0, 3])), gathered, None)
        bench.ops.copy_rows(gathered, None, scattered, bench.put(np.array([1, 7, 2])))
        return bench.get(scattered)

    assert np.array_equal(*both(case, DIMS, 8))


@pytest.mark.parametrize("chunks", [1, 1024, 70_001])
def test_upload_copies_its_chunks_and_no_more(kernels, chunks):
    nbytes = 16 * chunks
    source = kernels.alloc_pinned(nbytes)
    source[:] = np.random.default_rng(0).integers(1, 256, nbytes)
    out = kernels.alloc(nbytes + 64)
    kernels.from_host(np.zeros(out.nbytes, np.uint8), out)

    mapped = Tensor(source.ctypes.data, source.shape)
    kernels.launcher.launch(UPLOAD, (UPLOAD_BLOCKS, 1, 1), source=mapped, out=out, chunks=chunks)
    assert np.array_equal(kernels.to_host(out), np.pad(source, (0, 64)))


@pytest.mark.parametrize("dtype", [Type.Q8_0, Type.Q6_K, Type.BF16, Type.F32], ids=type_name)
def test_requantize(both, dtype):
    rows = 37
    columns = 768

    def case(bench):
        zeros = np.zeros((rows, bytes_of(Type.Q4_0, columns)), np.uint8)
        out = bench.put(zeros, Type.Q4_0, (rows, columns))
        weight = bench.layer(dtype, rows, columns).weight
        bench.ops.requantize(weight, out)
        source = dequantize(bench.get(weight).view(np.uint8).reshape(rows, -1), dtype)
        return source, dequantize(bench.get(out).reshape(rows, -1), Type.Q4_0)

    (source, actual), (_, expected) = both(case, DIMS, 1)
    assert max_relative_error(actual, expected) < 0.08

    # A fused multiply-add may round a value that is halfway between two levels the other way.
    source, actual, expected = (values.reshape(-1, 32) for values in (source, actual, expected))
    step = np.abs(source).max(axis=1, keepdims=True) / 8
    is_tie = np.abs(source / step % 1 - 0.5) < 1e-5
    is_one_step_off = np.isclose(np.abs(actual - expected), step, rtol=2e-3)
    is_nearest_level = np.abs(actual - source) < 0.51 * step
    assert ((actual == expected) | (is_tie & is_one_step_off & is_nearest_level)).all()


@pytest.mark.parametrize("vocab_size", [5, 300, 50_257])
@pytest.mark.parametrize("top_k", [1, 4, 40, 256, 290])
@pytest.mark.parametrize("has_ties", [True, False], ids=["ties", "distinct"])
def test_top_logits_include_the_top_k(both, vocab_size, top_k, has_ties):
    def case(bench):
        if has_ties:
            logits = bench.rng.integers(3, size=(3, vocab_size)) - 1.0
        else:
            logits = bench.rng.normal(-3, 5, (3, vocab_size))
        return bench.ops.top_logits(bench.put(logits), min(top_k, vocab_size))

    for actual, expected in zip(*both(case, DIMS, 1), strict=True):
        found = dict(zip(actual.token_ids.tolist(), actual.logits.tolist(), strict=True))
        assert len(found) == len(actual.token_ids)
        assert [
            found.get(token) for token in expected.token_ids.tolist()
        ] == expected.logits.tolist()
        assert actual.logsumexp == pytest.approx(expected.logsumexp, abs=1e-4)


@pytest.mark.parametrize("bad_logit", [np.nan, np.inf])
def test_a_logit_that_is_not_finite_shows_in_the_logsumexp(both, bad_logit):
    def case(bench):
        logits = bench.rng.normal(size=(1, 5000))
        logits[0, 1234] = bad_logit
        return bench.ops.top_logits(bench.put(logits), 1)[0].logsumexp

    assert not np.isfinite(both(case, DIMS, 1)).any()

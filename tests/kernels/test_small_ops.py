import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize

from ntx_gds.backend.cuda.launch import core as shapes
from ntx_gds.backend.ops.core import Dims
from tests.support.backends import error

DIMS = Dims(
    n_embd=64, heads=1, kv_heads=1, head_dim=64, n_ff=64, vocab_size=300, eps=1e-5, rope_neox=False
)


def test_copy_rows(both):
    def case(b):
        source, gathered, scattered = b.normal(9, 1028), b.poison(3, 1028), b.normal(9, 1028)
        b.ops.copy_rows(source, b.put(np.array([8, 0, 3])), gathered, None)
        b.ops.copy_rows(gathered, None, scattered, b.put(np.array([1, 7, 2])))
        return b.get(scattered)

    assert np.array_equal(*both(case, DIMS, 8))


@pytest.mark.parametrize("chunks", [1, 1024, 70_001])
def test_upload_copies_its_chunks_and_no_more(kernels, chunks):
    source = kernels.alloc_pinned(16 * chunks)
    source[:] = np.random.default_rng(0).integers(1, 256, len(source))
    kernels.from_host(np.zeros(len(source) + 64, np.uint8), out := kernels.alloc(len(source) + 64))
    args = struct.pack("2Qq", source.ctypes.data, out.address, chunks)
    kernels.launcher.launch(shapes.UPLOAD, (shapes.UPLOAD_BLOCKS, 1, 1), args)
    assert np.array_equal(kernels.to_host(out), np.pad(source, (0, 64)))


@pytest.mark.parametrize(
    "kind", [Type.Q8_0, Type.Q6_K, Type.BF16, Type.F32], ids=lambda kind: kind.name
)
def test_shrink(both, kind):
    def case(b):
        out = b.put(np.zeros((37, 24 * 18), np.uint8), Type.Q4_0, (37, 768))
        weight = b.layer(kind, 37, 768).weight
        b.ops.requantize(weight, out)
        source = dequantize(b.get(weight).view(np.uint8).reshape(37, -1), kind)
        return source, dequantize(b.get(out).reshape(37, -1), Type.Q4_0)

    (source, actual), (_, expected) = both(case, DIMS, 1)
    assert error(actual, expected) < 0.08

    # A fused multiply-add may round a value that is halfway between two levels the other way.
    source, actual, expected = (values.reshape(-1, 32) for values in (source, actual, expected))
    step = np.abs(source).max(axis=1, keepdims=True) / 8
    is_tie = np.abs(source / step % 1 - 0.5) < 1e-5
    is_next_level = np.isclose(np.abs(actual - expected), step, rtol=2e-3) & (
        np.abs(actual - source) < 0.51 * step
    )
    assert ((actual == expected) | (is_tie & is_next_level)).all()


@pytest.mark.parametrize("vocabulary", [5, 300, 50_257])
@pytest.mark.parametrize("wanted", [1, 4, 40, 256, 290])
@pytest.mark.parametrize("levels", [3, None], ids=["ties", "distinct"])
def test_candidates_hold_the_top(both, vocabulary, wanted, levels):
    def case(b):
        shape = (3, vocabulary)
        values = b.rng.integers(levels, size=shape) - 1.0 if levels else b.rng.normal(-3, 5, shape)
        return b.ops.top_logits(b.put(values), min(wanted, vocabulary))

    for actual, expected in zip(*both(case, DIMS, 1), strict=True):
        found = dict(zip(actual.tokens.tolist(), actual.logits.tolist(), strict=True))
        assert len(found) == len(actual.tokens)
        assert [found.get(token) for token in expected.tokens.tolist()] == expected.logits.tolist()
        assert actual.logsumexp == pytest.approx(expected.logsumexp, abs=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_logit_that_is_not_finite_shows(both, bad):
    def case(b):
        values = b.rng.normal(size=(1, 5000))
        values[0, 1234] = bad
        return b.ops.top_logits(b.put(values), 1)[0].logsumexp

    assert not np.isfinite(both(case, DIMS, 1)).any()

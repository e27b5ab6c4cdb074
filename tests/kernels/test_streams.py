"""The reads and writes of several residual streams equal NumPy's."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.core import Dims
from ntx_gds.backend.ops.streams import GatedStreamWeights, MhcWeights, StreamDims, StreamRead
from tests.kernels.bench import gpu_only
from tests.support.backends import max_relative_error

STREAMS = 4
# These magnitudes tell a norm of each stream from one of them all, and would overflow FP16.
MAGNITUDES = np.array([0.1, 1, 3, 30]) * 1e4


def dims_of(n_embd, rank=0):
    extras = (StreamDims(STREAMS, rank),)
    return Dims(n_embd, 2, 1, 32, n_ff=0, vocab_size=8, eps=1e-2, rope_neox=True, extras=extras)


def tolerance(num_rows):
    return 1e-4 if num_rows <= 8 else 3e-3  # Tensor cores take FP16 inputs.


def read_and_write(bench, num_rows, n_embd, read, write):
    """Returns the branch's input, and how the write changed the streams."""
    streams = bench.rng.normal(size=(num_rows, STREAMS, n_embd)) * MAGNITUDES[:, None]
    x = bench.put(streams.reshape(num_rows, -1))
    before = bench.get(x).copy()
    sizes = (n_embd, n_embd, StreamDims(STREAMS).mixing_floats)
    out = StreamRead(*(bench.poison(num_rows, size) for size in sizes))
    read(x, out)
    assert not bench.get(out.output).any()
    assert np.array_equal(bench.get(x), before)
    if not write:
        return (bench.get(out.input),)
    write(out._replace(output=bench.normal(num_rows, n_embd, std=1e5)), x)
    return bench.get(out.input), bench.get(x) - before


def check_mhc(both, num_rows, n_embd, dtype, *, for_branch=True):
    def case(bench):
        num_logits = StreamDims(STREAMS).mixing_floats if for_branch else STREAMS
        weights = MhcWeights(
            fn=bench.layer(dtype, num_logits, STREAMS * n_embd).weight,
            scale=bench.normal(3 if for_branch else 1, mean=1.5, std=0.3),
            base=bench.normal(num_logits),
            eps=0.02,
        )

        def read(x, out):
            bench.ops.mhc_read(x, weights, out)

        def write(out, x):
            bench.ops.mhc_write(out, 3, 0.02, x)

        return read_and_write(bench, num_rows, n_embd, read, write if for_branch else None)

    for actual, expected in zip(*both(case, dims_of(n_embd), num_rows), strict=True):
        assert max_relative_error(actual, expected) < tolerance(num_rows)


def check_gated(both, num_rows, n_embd, rank, dtypes):
    down_type, up_type, inject_type = dtypes
    width = STREAMS * n_embd

    def case(bench):
        weights = GatedStreamWeights(
            norm=bench.normal(width, mean=3),
            down=bench.layer(down_type, rank, width, extras=True),
            up=bench.layer(up_type, width, rank, extras=True),
            inject=None if inject_type is None else bench.layer(inject_type, STREAMS, width),
        )

        def read(x, out):
            bench.ops.gated_read(x, weights, out)

        write = bench.ops.gated_write if weights.inject else None
        return read_and_write(bench, num_rows, n_embd, read, write)

    for actual, expected in zip(*both(case, dims_of(n_embd, rank), num_rows), strict=True):
        assert max_relative_error(actual, expected) < tolerance(num_rows)


@pytest.mark.parametrize("num_rows", [1, 3, 9])
@pytest.mark.parametrize("for_branch", [True, False])
def test_mhc(both, num_rows, for_branch):
    check_mhc(both, num_rows, 96, Type.F32, for_branch=for_branch)


@pytest.mark.parametrize("num_rows", [1, 3, 9])
@pytest.mark.parametrize("inject_type", [Type.F32, None])
def test_gated(both, num_rows, inject_type):
    check_gated(both, num_rows, 96, 64, (Type.Q8_0, Type.IQ4_NL, inject_type))


def test_streams_wider_than_a_block(both):
    check_mhc(both, 2, 2240, Type.IQ2_S)


def test_the_mean_of_repeated_streams_is_their_values(both):
    def case(bench):
        values = bench.normal(3, 1056)
        x = bench.poison(3, STREAMS * 1056)
        mean = bench.poison(3, 1056)
        bench.ops.repeat_streams(values, x)
        bench.ops.mean_of_streams(x, mean)
        assert np.array_equal(bench.get(x), np.tile(bench.get(values), STREAMS))
        return max_relative_error(bench.get(mean), bench.get(values))

    assert max(both(case, dims_of(1056), 3)) < 1e-6


@gpu_only
@pytest.mark.parametrize("num_rows", [1, 8, 40, 600])
def test_real_sizes(both, num_rows):
    check_mhc(both, num_rows, 4096, Type.F32)
    check_mhc(both, num_rows, 7168, Type.Q8_0, for_branch=False)
    check_gated(both, num_rows, 2560, 320, (Type.Q4_K, Type.Q5_0, Type.BF16))

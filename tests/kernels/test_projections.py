"""Joint and grouped projections equal NumPy's."""

import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.projections import share_blocks
from ntx_gds.backend.ops.core import Dims
from ntx_gds.backend.ops.projections import ProjectionDims
from tests.kernels.bench import gpu_only
from tests.support.backends import max_relative_error

THREE_TYPES = [(Type.Q8_0, 40), (Type.F32, 6), (Type.Q8_0, 72), (Type.Q5_0, 33), (Type.F32, 8)]


def compare(both, case, shape, num_rows):
    dims = Dims(32, 2, 1, 32, n_ff=0, vocab_size=8, eps=1e-2, rope_neox=True, extras=(shape,))
    for actual, expected in zip(*both(case, dims, num_rows), strict=True):
        assert max_relative_error(actual, expected) < (2e-4 if num_rows == 1 else 3e-3)


def check_project(both, num_rows, inputs, matrices):
    def case(bench):
        layers = [
            (bench.layer(dtype, outputs, inputs, extras=True), bench.poison(num_rows, outputs))
            for dtype, outputs in matrices
        ]
        bench.ops.project(bench.normal(num_rows, inputs), bench.normal(inputs, mean=1), layers)
        return [bench.get(out) for _, out in layers]

    compare(both, case, ProjectionDims(inputs, sum(size for _, size in matrices)), num_rows)


def check_grouped(both, num_rows, dtype, groups, outputs, inputs):
    def case(bench):
        weight = bench.layer(dtype, groups * outputs, inputs).weight
        x = bench.normal(num_rows, groups * inputs, std=1e5)
        out = bench.poison(num_rows, groups * outputs)
        bench.ops.grouped_linear(x, weight._replace(shape=(groups, outputs, inputs)), out)
        return [bench.get(out)]

    compare(both, case, ProjectionDims(inputs, groups * outputs, groups), num_rows)


@pytest.mark.parametrize("num_rows", [1, 5])
def test_several_matrices_read_one_input(both, num_rows):
    check_project(both, num_rows, 96, THREE_TYPES)


def test_more_types_than_one_launch_takes(both):
    check_project(both, 1, 96, [*THREE_TYPES, (Type.F16, 16)])


@pytest.mark.parametrize("num_rows", [1, 3, 70])
def test_each_group_has_its_own_input(both, num_rows):
    check_grouped(both, num_rows, Type.Q8_0, groups=3, outputs=22, inputs=512)


def test_every_job_gets_a_block_and_all_run_at_once():
    assert share_blocks([4] * 8, 132) == [16] * 8
    assert share_blocks([1000, 1, 1], 10) == [8, 1, 1]
    assert share_blocks([5, 5, 5], 2) == [1, 1, 1]


@gpu_only
@pytest.mark.parametrize("num_rows", [1, 8, 600])
def test_real_sizes(both, num_rows):
    compressors = [(Type.BF16, size) for size in (1024, 1024, 256, 256, 64)]
    check_project(both, num_rows, 4096, [(Type.Q8_0, 1024), (Type.Q4_K, 512), *compressors])
    check_project(both, num_rows, 1024, [(Type.Q8_0, 32768), (Type.Q8_0, 8192)])
    check_grouped(both, num_rows, Type.Q8_0, groups=8, outputs=1024, inputs=4096)

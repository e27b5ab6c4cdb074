"""These fixtures run a case on the kernels, emulated or on a GPU, and on NumPy."""

import pytest

from tests.kernels.bench import Bench
from tests.support.backends import GPU, make_backend


@pytest.fixture(scope="module", params=["emulated", GPU])
def kernels(request):
    with make_backend(request.param) as backend:
        yield backend


@pytest.fixture
def both(kernels):
    """Runs `case(bench)` twice on the same random values. Returns (the kernels', NumPy's)."""

    def run(case, dims, max_rows):
        with kernels.scope(), make_backend("numpy") as reference:
            actual = case(Bench(kernels, dims, max_rows))
            expected = case(Bench(reference, dims, max_rows))
            return actual, expected

    return run

"""Runs the models that the oracles judge on the CUDA ops."""

import numpy as np
import pytest

from ntx_gds.report import Reporter
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.sizes import MIB
from ntx_gds.speculative.config import SpeculativeConfig
from tests.support.architectures import SHAPES, VARIANTS, write
from tests.support.backends import load, load_with_speculator, random_tokens, run
from tests.support.requests import make_requests
from tests.support.strict import assert_equals_numpy

CLOSE = 1e-2  # Tensor cores take FP16 inputs.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "cpu") for name in VARIANTS),
        *((name, "emulated") for name in SHAPES),
        *(pytest.param(name, "gpu", marks=pytest.mark.gpu) for name in VARIANTS),
    ],
)
def test_logits_equal_numpy(file_of, name, backend):
    passes = (
        random_tokens(600 if backend == "gpu" else 24),
        *([token] for token in range(6)),
        *[[7, 8]] * 3,
    )
    errors = assert_equals_numpy(file_of(name), backend, passes, CLOSE)
    # Beside the bound on every position, there is a tighter one on typical decode.
    assert np.median(errors[-12:]) < CLOSE / 2


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES)
def test_all_three_tiers_give_the_same_bits(tmp_path, name):
    path = write(tmp_path, name, changes={"n_embd": 1024, "n_ff": 256, "layers": 6})
    passes = random_tokens(70), [1], [2], [3], [4, 5]

    def room(model):
        return model.head.nbytes + 2 * max(unit.nbytes for unit in model.units) + 16 * MIB

    with load(path, "gpu") as runner:
        expected = run(runner, *passes)
        model_bytes = runner.plan.weight_bytes["vram"]
    seen = set()
    for ram in (0, model_bytes // 4, 2 * model_bytes):
        with load(path, "gpu", weight_budget=room, ram=ram) as runner:
            assert np.array_equal(run(runner, *passes), expected)
            seen |= {tier for tier, nbytes in runner.plan.weight_bytes.items() if nbytes}
    assert seen == {"vram", "ram", "disk"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen35moe", "glm4moe"])
def test_mtp_changes_no_token(steady_file_of, name):
    path = steady_file_of(name)

    def answer(speculative):
        with load_with_speculator(path, "gpu", speculative=speculative) as (runner, speculator):
            requests = make_requests(path, [random_tokens(30)], 12)
            EngineLoop(runner, speculator, Reporter()).complete(requests)
        return requests[0].output_ids

    assert answer(SpeculativeConfig("mtp", 8)) == answer(SpeculativeConfig())

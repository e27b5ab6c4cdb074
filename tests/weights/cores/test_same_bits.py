"""No logit depends on the share that the CPU's cores take."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.core import WEIGHT_TYPES
from ntx_gds.modelfile.tensor_types import F8_E4M3, Q2_0
from ntx_gds.native.library import supported_instruction_sets
from ntx_gds.weights.cores.split import RowSplitter
from ntx_gds.weights.experts.placement import min_expert_bytes
from tests.kernels.bench import type_name
from tests.support.architectures import GEMMA4, VARIANTS, write
from tests.support.backends import GPU, half_resident, load, one_slot, random_tokens, run
from tests.support.converted import MAIN_MODELS, converted_file
from tests.support.cores import backend_with_cores, configure_workers, force_share
from tests.support.moe_models import vram_for
from tests.support.tiny import write_tiny

BACKENDS = ["emulated", GPU]
SHARES = (0.0, 0.4, 0.8, 1.0)


def run_counting(runner, passes):
    """Returns the logits, and the bytes that the link and the cores took."""
    traffic = runner.weights.traffic
    link_before = traffic.streamed_bytes["ram"]
    cores_before = traffic.cpu_bytes
    logits = run(runner, *passes)
    traffic.sync_counters()
    return logits, traffic.streamed_bytes["ram"] - link_before, traffic.cpu_bytes - cores_before


def assert_every_share_agrees(patch, path, backend, passes, budget, instruction_sets=(None,)):
    with load(path, backend) as resident:
        expected = run(resident, *passes)
    assert np.isfinite(expected).all()

    for instruction_set in instruction_sets:
        configure_workers(patch, instruction_set=instruction_set)
        with load(path, backend_with_cores(backend), weight_budget=budget) as runner:
            runner.pool.reserve(runner.plan.max_floor)
            runner.pool.fit = lambda nbytes: None  # So the weights have only their budget.
            for share in SHARES:
                force_share(patch, share)
                logits, link_bytes, core_bytes = run_counting(runner, passes)
                assert np.array_equal(logits, expected), (instruction_set, share)
                assert (core_bytes > 0) == (share > 0), share
                if share == 1 and runner.model.moe_config:
                    assert link_bytes == 0
            assert runner.cores.workers.late_passes == 0


def one_slot_and_few_experts(model):
    return one_slot(model) + min_expert_bytes(model.expert_layers)


def record_splits(patch):
    """Returns a list that collects each streamed unit's split, which is None if it stays whole."""
    splits = []
    split = RowSplitter.split

    def spy(splitter, part, host_copy):
        splits.append(split(splitter, part, host_copy))
        return splits[-1]

    patch.setattr(RowSplitter, "split", spy)
    return splits


def small_moe(path, **options):
    defaults = {"arch": "qwen3moe", "layers": 2, "experts": 12, "experts_used": 3, "n_ff": 64}
    return write_tiny(path, **defaults | {"types": Type.Q8_0} | options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_experts(tmp_path, monkeypatch, backend):
    path = small_moe(tmp_path / "m.gguf")
    passes = [1], [2], [3, 4], [5, 6, 7]
    assert_every_share_agrees(monkeypatch, path, backend, passes, vram_for(10))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "n_ff"), [(Q2_0, 704), (Type.Q1_0, 640), (F8_E4M3, 160)], ids=["Q2_0", "Q1_0", "F8"]
)
def test_experts_whose_rows_end_in_a_short_step(tmp_path, monkeypatch, backend, dtype, n_ff):
    def types(name):
        return dtype if "_exps" in name else Type.Q8_0

    path = small_moe(tmp_path / "m.gguf", n_embd=128, n_ff=n_ff, types=types)
    passes = [1], [2, 3], [4, 5, 6]
    assert_every_share_agrees(monkeypatch, path, backend, passes, vram_for(10))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_ten_of_512_experts(tmp_path, monkeypatch, backend):
    path = small_moe(
        tmp_path / "m.gguf", layers=1, n_embd=64, n_ff=32, experts=512, experts_used=10
    )
    num_rows = 16 if backend == "gpu" else 1
    passes = np.arange(3 * num_rows).reshape(3, num_rows).tolist()
    assert_every_share_agrees(monkeypatch, path, backend, passes, vram_for(10 * num_rows + 2))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("experts", [0, 12])
def test_gelu_and_post_norms(tmp_path, monkeypatch, backend, experts):
    path = write_tiny(
        tmp_path / "m.gguf", replace(GEMMA4, experts=experts, layers=4), types=Type.Q8_0
    )
    budget = vram_for(10) if experts else half_resident
    assert_every_share_agrees(monkeypatch, path, backend, [[1], [2, 3], [4]], budget)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("arch", ["llama", "qwen2"])
def test_dense_rows(tmp_path, monkeypatch, backend, arch):
    path = write_tiny(tmp_path / "m.gguf", arch=arch, layers=4, n_ff=256, types=Type.Q8_0)
    passes = [1], [2], [3, 4], [5]
    assert_every_share_agrees(monkeypatch, path, backend, passes, half_resident)


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        pytest.param("emulated", "gpt-oss", marks=pytest.mark.slow),
        *(pytest.param("gpu", name, marks=pytest.mark.gpu) for name in VARIANTS),
    ],
)
def test_architectures(tmp_path, monkeypatch, backend, name):
    path = write(tmp_path, name, Type.Q8_0)
    budget = vram_for(8) if VARIANTS[name].experts else half_resident
    tokens = random_tokens(30 if backend == "gpu" else 3)
    passes = [3, 4], *([token] for token in tokens)
    assert_every_share_agrees(monkeypatch, path, backend, passes, budget)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MAIN_MODELS)
def test_converted_models(monkeypatch, backend, name):
    path = converted_file(name)
    passes = [[token] for token in random_tokens(30 if backend == "gpu" else 2)]
    with load(path, backend) as resident:
        expected = run(resident, *passes)
        moe = resident.model.moe_config
    configure_workers(monkeypatch)
    force_share(monkeypatch, 0.6)

    def core_bytes_at(budget):
        with load(path, backend_with_cores(backend), weight_budget=budget) as runner:
            runner.pool.reserve(runner.plan.max_floor)
            runner.pool.fit = lambda nbytes: None  # So the weights have only their budget.
            logits, _, core_bytes = run_counting(runner, passes)
        assert np.array_equal(logits, expected)
        return core_bytes

    if moe is None:
        assert core_bytes_at(half_resident)
        return
    # With the first budget only experts come from RAM. With the second, the layers do too.
    assert core_bytes_at(vram_for(moe.router.top_k + 2))
    splits = record_splits(monkeypatch)
    assert core_bytes_at(one_slot_and_few_experts)
    assert any(splits)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", sorted(WEIGHT_TYPES), ids=type_name)
def test_experts_of_every_type_and_instruction_set(tmp_path, monkeypatch, dtype):
    def types(name):
        return dtype if "_exps" in name else Type.Q8_0

    # Rows of 1,280 values give some lanes a second run, and some none.
    path = small_moe(tmp_path / "m.gguf", n_embd=1280, n_ff=512, layers=3, types=types)
    passes = *([token] for token in random_tokens(4)), [1, 2], random_tokens(16), [3]
    assert_every_share_agrees(
        monkeypatch, path, "gpu", passes, vram_for(18), supported_instruction_sets()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", sorted(WEIGHT_TYPES), ids=type_name)
def test_dense_rows_of_every_type_and_instruction_set(tmp_path, monkeypatch, dtype):
    def types(name):
        return dtype if "ffn" in name else Type.Q8_0

    path = write_tiny(tmp_path / "m.gguf", n_embd=1280, n_ff=2304, layers=8, types=types)
    passes = [[token] for token in random_tokens(4)]
    assert_every_share_agrees(
        monkeypatch, path, "gpu", passes, half_resident, supported_instruction_sets()
    )

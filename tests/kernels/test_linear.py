"""Matvec, matmul and the cuBLAS path equal NumPy, for every weight type."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf.quants import _type_traits

from ntx_gds.backend.cuda.tuning import TuningCache
from ntx_gds.backend.ops.core import WEIGHT_TYPES, Dims
from ntx_gds.modelfile.tensor_types import BLOCK_SIZES, F8_E4M3, Q2_0, TYPES_BY_NAME
from ntx_gds.paths import shipped_dir
from tests.kernels.bench import type_name
from tests.support.backends import max_relative_error

DIMS = Dims(
    n_embd=2304,
    n_head=4,
    n_head_kv=2,
    head_dim=64,
    n_ff=2304,
    vocab_size=600,
    eps=1e-5,
    rope_neox=False,
)
HEADERS = sorted(path.stem.upper() for path in (shipped_dir("kernels") / "quant").iterdir())
MATVEC_TOLERANCE = 1e-4  # Its input is 16-bit integers.
GEMM_TOLERANCE = 2e-3  # Its input is FP16.


def tolerance(num_tokens):
    return MATVEC_TOLERANCE if num_tokens == 1 else GEMM_TOLERANCE


def awkward_columns(dtype):
    """Returns a width that no step divides, so rows start at every alignment the type allows."""
    if "K" in dtype.name or dtype.name.startswith(("IQ", "TQ")):
        return 2304
    block_values, _ = BLOCK_SIZES[dtype]
    return 2304 - max(block_values, 32)


def test_every_type_that_llama_cpp_decodes_has_a_header():
    decoded = {*_type_traits, Type.F32, Type.F16, Type.Q1_0, Q2_0, F8_E4M3}
    assert {TYPES_BY_NAME[name] for name in HEADERS} == WEIGHT_TYPES == decoded


@pytest.mark.parametrize("name", HEADERS)
def test_format(both, name):
    dtype = TYPES_BY_NAME[name]
    columns = awkward_columns(dtype)

    def case(bench):
        layer = bench.layer(dtype, 67, columns)
        dequantized = bench.poison(67, columns)
        one_row = bench.poison(1, 67)
        three_rows = bench.poison(3, 67)
        bench.ops.dequantize(layer.weight, dequantized)
        bench.ops.linear(bench.normal(1, columns), layer, one_row)
        bench.ops.linear(bench.normal(3, columns), layer, three_rows)
        return bench.get(dequantized), bench.get(one_row), bench.get(three_rows)

    dequantize_error, matvec_error, matmul_error = map(max_relative_error, *both(case, DIMS, 8))
    assert dequantize_error < 2e-7
    assert matvec_error < MATVEC_TOLERANCE
    assert matmul_error < GEMM_TOLERANCE


@pytest.mark.parametrize("dtype", [Type.Q4_K, Type.Q6_K, Type.F16], ids=type_name)
@pytest.mark.parametrize("num_tokens", [1, 2, 9, 31, 64, 130, 600])
def test_norm_bias_scale_and_residual(both, dtype, num_tokens):
    def case(bench):
        out = bench.normal(num_tokens, 411)
        layer = bench.layer(dtype, 411, 768, extras=True)
        x = bench.normal(num_tokens, 768, std=30)
        bench.ops.linear(x, layer, out, norm=bench.normal(768, mean=1), add=True)
        return bench.get(out)

    dims = replace(DIMS, n_embd=768, n_ff=256)
    assert max_relative_error(*both(case, dims, num_tokens)) < tolerance(num_tokens)


@pytest.mark.parametrize("choice", [0, 1], ids=["ours", "cublas"])
def test_either_tuned_gemm_is_right(both, kernels, monkeypatch, choice):
    monkeypatch.setattr(kernels.launcher, "fastest", lambda key, candidates: choice)

    def case(bench):
        out = bench.poison(70, 600)
        bench.ops.linear(bench.normal(70, 256), bench.layer(Type.Q8_0, 600, 256), out)
        return bench.get(out)

    assert max_relative_error(*both(case, replace(DIMS, n_embd=256, n_ff=256), 70)) < GEMM_TOLERANCE


@pytest.mark.parametrize("num_tokens", [1, 5, 600])
@pytest.mark.parametrize("magnitude", [1.0, 3e4], ids=["ordinary", "past-fp16"])
def test_feed_forward_with_mixed_types(both, num_tokens, magnitude):
    def case(bench):
        x = bench.normal(num_tokens, 256)
        norm = bench.normal(256, mean=magnitude, std=magnitude)
        gate = bench.layer(Type.Q5_0, 512, 256, extras=True)
        up = bench.layer(Type.IQ3_S, 512, 256, extras=True)
        down = bench.layer(Type.Q6_K, 256, 512, extras=True)
        bench.ops.feed_forward(x, norm, gate, up, down, out=x)
        return bench.get(x)

    dims = replace(DIMS, n_embd=256, n_ff=512)
    assert max_relative_error(*both(case, dims, num_tokens)) < 2 * tolerance(num_tokens)


@pytest.mark.parametrize("columns", [28672, 106496], ids=["70B", "too-long-for-shared-memory"])
def test_long_rows(both, columns):
    def case(bench):
        out = bench.poison(1, 19)
        bench.ops.linear(bench.normal(1, columns), bench.layer(Type.Q6_K, 19, columns), out)
        return bench.get(out)

    assert (
        max_relative_error(*both(case, replace(DIMS, n_embd=256, n_ff=columns), 1)) < GEMM_TOLERANCE
    )


@pytest.mark.parametrize("num_tokens", [1, 3])
def test_zero_input_gives_zero(both, num_tokens):
    def case(bench):
        out = bench.poison(num_tokens, 67)
        x = bench.put(np.zeros((num_tokens, 2304)))
        bench.ops.linear(x, bench.layer(Type.Q4_K, 67, 2304), out)
        return bench.get(out)

    actual, _ = both(case, DIMS, 8)
    assert not actual.any()


def test_a_measured_choice_lasts(tmp_path):
    assert TuningCache(tmp_path, "card").get("shape", 2, lambda: 0) == 0
    assert TuningCache(tmp_path, "card").get("shape", 2, lambda: 1) == 0
    assert TuningCache(tmp_path, "other card").get("shape", 2, lambda: 1) == 1


def test_without_a_writable_cache_the_last_candidate_is_chosen(tmp_path):
    not_a_folder = tmp_path / "file"
    not_a_folder.touch()
    assert TuningCache(not_a_folder, "card").get("shape", 2, lambda: 0) == 1

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf.quants import _type_traits

from ntx_gds.backend.cuda.tuning import Choices
from ntx_gds.backend.ops.core import WEIGHT_TYPES, Dims
from ntx_gds.paths import shipped
from tests.support.backends import error

DIMS = Dims(
    n_embd=2304,
    heads=4,
    kv_heads=2,
    head_dim=64,
    n_ff=2304,
    vocab_size=600,
    eps=1e-5,
    rope_neox=False,
)
HEADERS = sorted(path.stem.upper() for path in (shipped("kernels") / "quant").iterdir())
ONE_ROW, MANY_ROWS = 1e-4, 2e-3  # 16-bit integer inputs; halves


def tolerance(tokens):
    return ONE_ROW if tokens == 1 else MANY_ROWS


def awkward_columns(kind):
    """No multiple of any step, and rows that start at every alignment the format allows."""
    return (
        2304
        if "K" in kind.name or kind.name[:2] in ("IQ", "TQ")
        else 2240
        if kind == Type.NVFP4
        else 2272
    )


def test_every_type_that_gguf_decodes_has_a_header():
    assert {Type[name] for name in HEADERS} == WEIGHT_TYPES == {*_type_traits, Type.F32, Type.F16}


@pytest.mark.parametrize("name", HEADERS)
def test_format(both, name):
    kind, columns = Type[name], awkward_columns(Type[name])

    def case(b):
        layer, results = b.layer(kind, 67, columns), [b.poison(67, columns)]
        b.ops.dequantize(layer.weight, results[0])
        for tokens in (1, 3):
            results.append(b.poison(tokens, 67))
            b.ops.linear(b.normal(tokens, columns), layer, results[-1])
        return [b.get(result) for result in results]

    actual, expected = both(case, DIMS, 8)
    assert error(actual[0], expected[0]) < 2e-7
    assert error(actual[1], expected[1]) < ONE_ROW
    assert error(actual[2], expected[2]) < MANY_ROWS


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q6_K, Type.F16], ids=lambda kind: kind.name)
@pytest.mark.parametrize("tokens", [1, 2, 9, 31, 64, 130, 600])
def test_norm_bias_scale_and_residual(both, kind, tokens):
    def case(b):
        out, layer = b.normal(tokens, 411), b.layer(kind, 411, 768, extras=True)
        b.ops.linear(
            b.normal(tokens, 768, std=30), layer, out, norm=b.normal(768, mean=1), add=True
        )
        return b.get(out)

    assert error(*both(case, replace(DIMS, n_embd=768, n_ff=256), tokens)) < tolerance(tokens)


@pytest.mark.parametrize("way", [0, 1], ids=["ours", "cublas"])
def test_either_way_between_the_thresholds(both, kernels, monkeypatch, way):
    monkeypatch.setattr(kernels.launcher, "fastest", lambda key, ways: way)

    def case(b):
        out = b.poison(70, 600)
        b.ops.linear(b.normal(70, 256), b.layer(Type.Q8_0, 600, 256), out)
        return b.get(out)

    assert error(*both(case, replace(DIMS, n_embd=256, n_ff=256), 70)) < MANY_ROWS


@pytest.mark.parametrize("tokens", [1, 5, 600])
@pytest.mark.parametrize("size", [1.0, 3e4], ids=["ordinary", "past-half-precision"])
def test_feed_forward_with_mixed_types(both, tokens, size):
    def case(b):
        x, norm = b.normal(tokens, 256), b.normal(256, mean=size, std=size)
        gate, up = (
            b.layer(Type.Q5_0, 512, 256, extras=True),
            b.layer(Type.IQ3_S, 512, 256, extras=True),
        )
        b.ops.feed_forward(x, norm, gate, up, b.layer(Type.Q6_K, 256, 512, extras=True))
        return b.get(x)

    assert error(*both(case, replace(DIMS, n_embd=256, n_ff=512), tokens)) < 2 * tolerance(tokens)


@pytest.mark.parametrize("columns", [28672, 106496], ids=["70B", "too-long-for-shared-memory"])
def test_long_rows(both, columns):
    def case(b):
        out = b.poison(1, 19)
        b.ops.linear(b.normal(1, columns), b.layer(Type.Q6_K, 19, columns), out)
        return b.get(out)

    assert error(*both(case, replace(DIMS, n_embd=256, n_ff=columns), 1)) < MANY_ROWS


@pytest.mark.parametrize("tokens", [1, 3])
def test_zero_input_gives_zero(both, tokens):
    def case(b):
        out = b.poison(tokens, 67)
        b.ops.linear(b.put(np.zeros((tokens, 2304))), b.layer(Type.Q4_K, 67, 2304), out)
        return b.get(out)

    assert not both(case, DIMS, 8)[0].any()


def test_a_measured_choice_lasts(tmp_path):
    assert Choices(tmp_path, "card").get("shape", 2, lambda: 0) == 0
    assert Choices(tmp_path, "card").get("shape", 2, lambda: 1) == 0
    assert Choices(tmp_path, "other card").get("shape", 2, lambda: 1) == 1
    (tmp_path / "file").touch()
    assert (
        Choices(tmp_path / "file", "card").get("shape", 2, lambda: 0) == 1
    )  # nowhere to remember it

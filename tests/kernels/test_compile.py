"""Every kernel compiles with NVRTC, which needs no GPU, in the shapes that each generation of card gets."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations

import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda import nvrtc
from ntx_gds.backend.cuda.launch import attention as attention_shapes
from ntx_gds.backend.cuda.launch import core as shapes
from ntx_gds.backend.cuda.source import grid_bytes
from ntx_gds.backend.ops.core import WEIGHT_TYPES, Dims
from ntx_gds.paths import shipped
from tests.kernels import test_attention_variants
from tests.kernels import test_delta_net as test_delta
from tests.kernels import test_mla as test_latent
from tests.kernels import test_moe as test_experts
from tests.kernels import test_mtp as test_prediction
from tests.support.cards import CARDS

DIMS = Dims(8192, 64, 8, 128, 28672, 128256, 1e-5, rope_neox=False)  # Llama 3 70B


def every_kernel(limits):
    kinds = sorted(WEIGHT_TYPES)
    for first in range(0, len(kinds), 3):  # a kernel takes three formats
        yield shapes.matvec(limits, tuple(kinds[first : first + 3]), 2048, True, shapes.STORE)
        yield shapes.matmul(limits, tuple(kinds[first : first + 3]), 2048, 8)
    yield shapes.matvec(limits, (Type.Q4_K, Type.Q4_K, Type.Q6_K), 8192, True, shapes.ROPE, DIMS)
    yield shapes.matvec(limits, (Type.Q4_K,), 8192, True, shapes.GATE)
    yield shapes.matvec(limits, (Type.Q6_K,), 14336, False, shapes.ADD)
    yield shapes.matmul(limits, (Type.Q6_K,), 28672, 64)
    for dims in (DIMS, replace(DIMS, head_dim=256, kv_type="q8_0", rope_neox=True)):
        yield from (
            attention_shapes.attention(limits, dims, True),
            attention_shapes.attention(limits, dims, False),
            attention_shapes.rope_store(dims),
        )
    yield from (shapes.to_halves(8192, True, False), shapes.to_halves(28672, False, True))
    yield from (shapes.dequantize(Type.IQ2_S, True), shapes.dequantize(Type.Q4_K, False))
    yield from (
        shapes.FINISH[True],
        shapes.COPY_ROWS,
        shapes.UPLOAD,
        shapes.SHORTLIST,
        shapes.shrink(Type.Q8_0),
    )
    for module in (test_attention_variants, test_delta, test_experts, test_latent, test_prediction):
        yield from module.compiled(limits)


@pytest.mark.parametrize("arch", CARDS)
def test_all_kernels_compile(arch):
    kernels = list(every_kernel(CARDS[arch]))
    assert sorted({kernel.name for kernel in kernels}) == sorted(
        path.stem for path in shipped("kernels").rglob("*.cu")
    )
    for kernel in kernels:
        assert (
            kernel.shared_bytes + sum(map(grid_bytes, set(kernel.formats)))
            <= CARDS[arch].shared_bytes
        )
    with ThreadPoolExecutor(4) as pool:
        assert all(
            image[:4] == b"\x7fELF"
            for image in pool.map(lambda k: nvrtc.compile_kernel(k, f"sm_{arch}"), kernels)
        )


@pytest.mark.parametrize("arch", [86, 89, 90, 120])
@pytest.mark.parametrize(
    "kind", [Type.Q4_K, Type.Q6_K, Type.Q8_0, Type.IQ2_S], ids=lambda kind: kind.name
)
def test_a_70b_decodes_by_matvec_on_current_cards(arch, kind):
    assert shapes.matvec(CARDS[arch], (kind,), DIMS.n_ff, False, shapes.ADD)


def test_the_smallest_card_multiplies_any_three_formats():
    assert all(
        shapes.matmul(CARDS[75], kinds, 2304, 64) for kinds in combinations(sorted(WEIGHT_TYPES), 3)
    )


def test_the_cache_knows_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    nvrtc.store(shapes.FINISH[True], "sm_86", b"image")
    assert nvrtc.cached(shapes.FINISH[True], "sm_86") == b"image"
    assert (
        nvrtc.cached(shapes.FINISH[True], "sm_89")
        is nvrtc.cached(shapes.FINISH[False], "sm_86")
        is None
    )
    (stored,) = nvrtc.kernel_cache().iterdir()
    stored.write_bytes(stored.read_bytes()[:-1])
    assert nvrtc.cached(shapes.FINISH[True], "sm_86") is None

"""Gates, sinks, windows and partial rope."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cpu.core import pack_entries, unpack_entries
from ntx_gds.backend.cuda.launch import attention as attention_shapes
from ntx_gds.backend.ops.attention import GateDims
from ntx_gds.backend.ops.core import PAGE_SIZE, Dims
from tests.support.attention_batches import BATCHES, PAGES, describe
from tests.support.backends import error

GPT_OSS = Dims(2880, 64, 8, 64, 0, 300, 1e-5, rope_neox=True)
QWEN = Dims(2048, 16, 2, 256, 0, 300, 1e-6, rope_neox=True, extras=(GateDims(4096),))
GLM = Dims(5120, 96, 8, 128, 0, 300, 1e-5, rope_neox=True)
SMALL = replace(GPT_OSS, n_embd=256, heads=8, kv_heads=2)
DEEP_TREE = [
    int(parent) for parent in np.arange(90) - np.random.default_rng(2).choice([1, 1, 1, 2], 90)
]
CASES = BATCHES | {
    "deep-tree": [(40, [max(parent, -1) for parent in DEEP_TREE])],
    "chain": [(700, [-1, 0, 1])],
}


def on_gpu_alone(test):
    return pytest.mark.gpu(pytest.mark.parametrize("kernels", ["gpu"], indirect=True)(test))


def compiled(limits):
    for kv_type in ("f16", "q8_0"):
        gpt_oss, qwen, glm = (replace(dims, kv_type=kv_type) for dims in (GPT_OSS, QWEN, GLM))
        yield from (
            attention_shapes.rope_store(qwen, 64, gated=True),
            attention_shapes.rope_store(glm, 64),
        )
        for few in (True, False):
            yield attention_shapes.attention(limits, gpt_oss, few, sinks=True, window=128)
            yield attention_shapes.attention(limits, qwen, few, gated=True)


def attend(both, dims, sequences, window=None, sink=0.0):
    """With sinks if there is a `window`, and else with gates. Entries that no window reaches are NaN."""

    def case(b):
        rows, filled, new = describe(b, sequences)
        if window:
            owns = np.split(np.array(filled, int), np.cumsum([cached for cached, _ in sequences]))
            filled = [entry for own in owns for entry in own[-window:]]
        cache = np.full((PAGES * PAGE_SIZE, dims.kv_slot_bytes), 0xFF, np.uint8)
        entries = pack_entries(
            b.rng.normal(size=(len(filled + new), 2, dims.kv_heads, dims.head_dim)), dims
        )
        cache[filled + new, : entries.shape[1]] = entries
        q, cache = b.normal(len(new), dims.heads * dims.head_dim, std=1.5), b.put(cache)
        gates, sinks = b.put(b.rng.random(q.shape)), b.normal(dims.heads, mean=4 + sink, std=2)
        results = [b.poison(*q.shape), q]  # the second in place
        for out in results:
            if window is None:
                b.ops.gated_attention(q, rows, cache, gates, out)
            else:
                b.ops.sink_attention(q, rows, cache, sinks, window, out)
        assert np.array_equal(*map(b.get, results))
        return b.get(results[0]).reshape(-1, dims.head_dim)

    return error(*both(case, dims, 128))


@pytest.mark.parametrize(
    ("window", "kv_type"), [(0, "f16"), (1, "f16"), (20, "q8_0"), (128, "f16"), (400, "q8_0")]
)
def test_sinks_and_windows(both, window, kv_type):
    """A window of 20 ends inside the deep tree, and one of 400 is split."""
    for name, sequences in CASES.items():
        assert attend(both, replace(SMALL, kv_type=kv_type), sequences, window) < 5e-3, name


@pytest.mark.parametrize("sink", [-200, 25])
def test_a_sink_far_from_the_scores(both, sink):
    assert attend(both, SMALL, CASES["long-decode"], 0, sink) < 5e-3


@pytest.mark.parametrize(("head_dim", "kv_type"), [(256, "f16"), (64, "q8_0")])
def test_gates(both, head_dim, kv_type):
    dims = replace(SMALL, head_dim=head_dim, kv_type=kv_type)
    for name in ("first-token", "long-decode", "late-prompt", "mixed-with-tree"):
        assert attend(both, dims, CASES[name]) < 5e-3, name


@on_gpu_alone
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize(("dims", "window"), [(GPT_OSS, 128), (GPT_OSS, 0), (QWEN, None), (GLM, 0)])
def test_real_attention(both, dims, window, kv_type):
    for name, sequences in CASES.items():
        assert attend(both, replace(dims, kv_type=kv_type), sequences, window) < 5e-3, name


def check_projection(both, dims, rope_size, head_norms, name):
    gated, q_width, kv_width = (
        bool(dims.extras),
        dims.heads * dims.head_dim,
        dims.kv_heads * dims.head_dim,
    )

    def case(b):
        rows, _, new = describe(b, CASES[name])
        heights = (1 + gated) * q_width, kv_width, kv_width
        qkv = tuple(b.layer(Type.Q8_0, height, dims.n_embd, extras=True) for height in heights)
        norms = (
            (b.normal(dims.head_dim, mean=1), b.normal(dims.head_dim, mean=1))
            if head_norms
            else None
        )
        cache = b.put(np.zeros((PAGES * PAGE_SIZE, dims.kv_slot_bytes), np.uint8))
        outputs = [b.poison(len(new), q_width) for _ in range(1 + gated)]
        x, norm, angles = (
            b.normal(len(new), dims.n_embd),
            b.normal(dims.n_embd, mean=1),
            b.normal(512, rope_size // 2, 2),
        )
        (b.ops.project_gated_qkv if gated else b.ops.project_qkv)(
            x, norm, qkv, norms, angles, rows, cache, *outputs
        )
        entries = b.get(cache).reshape(cache.shape)
        assert not np.delete(entries, new, axis=0).any()
        heads = np.concatenate(list(map(b.get, outputs))), unpack_entries(entries[new], dims)
        return [each.reshape(-1, dims.head_dim) for each in heads]

    (q, kv), (expected_q, expected_kv) = both(case, dims, 128)
    assert error(q, expected_q) < 2e-3
    assert error(kv, expected_kv) < (2e-3 if dims.kv_type == "f16" else 1e-2)


@pytest.mark.parametrize("name", ["decode", "late-prompt", "mixed-with-tree"])
@pytest.mark.parametrize(
    ("changes", "rope_size", "head_norms"),
    [
        ({"head_dim": 256, "extras": (GateDims(768),)}, 64, True),
        ({"extras": (GateDims(192),)}, 64, False),
        ({"head_dim": 128}, 64, False),
        ({"rope_neox": False, "kv_type": "q8_0"}, 22, True),
    ],
    ids=["gated-partial", "gated", "partial", "partial-neighbours"],
)
def test_projection(both, changes, rope_size, head_norms, name):
    check_projection(
        both, replace(SMALL, heads=3, kv_heads=1, **changes), rope_size, head_norms, name
    )


@on_gpu_alone
@pytest.mark.parametrize("name", ["decode", "prompt"])
@pytest.mark.parametrize(("dims", "head_norms"), [(GPT_OSS, False), (QWEN, True), (GLM, True)])
def test_real_projection(both, dims, head_norms, name):
    check_projection(both, dims, 64, head_norms, name)

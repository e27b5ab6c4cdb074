"""The projection to q, k and v, with its norms, gates and RoPE, equals NumPy's."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cpu.kv_cache import unpack_kv
from ntx_gds.backend.ops.gqa import GqaDims
from tests.kernels.bench import gpu_only
from tests.kernels.catalogue import GQA_LAYERS
from tests.support.attention_batches import (
    BATCHES,
    KV_SLOTS,
    dims_with,
    get_cache,
    put_cache,
    upload_batch,
)
from tests.support.backends import max_relative_error

SMALL = GqaDims(n_head=4, n_head_kv=2, head_dim=64)
QKV_TYPES = (Type.Q4_K, Type.Q8_0, Type.Q6_K)


def check_projection(both, gqa, sequences, *, rope_dim, qk_norm=False, **model_changes):
    dims = dims_with(gqa, **model_changes)
    norm_dims = (gqa.q_dim, gqa.kv_dim) if gqa.norm_spans_heads else (gqa.head_dim, gqa.head_dim)

    def case(bench):
        rows, _, new_slots = upload_batch(bench, sequences)
        qkv = [
            bench.layer(dtype, outputs, dims.n_embd, extras=True)
            for dtype, outputs in zip(QKV_TYPES, gqa.projected_dims, strict=False)
        ]
        qk_norms = tuple(bench.normal(size, mean=1) for size in norm_dims) if qk_norm else None
        x = bench.normal(rows.size, dims.n_embd)
        norm = bench.normal(dims.n_embd, mean=1)
        angles = bench.normal(rows.size, rope_dim // 2, 2) if rope_dim else None
        cache = put_cache(bench, np.zeros((KV_SLOTS, dims.kv_slot_bytes), np.uint8))
        q = bench.poison(rows.size, gqa.q_dim)
        gates = bench.poison(rows.size, gqa.q_dim) if gqa.gated else None
        bench.ops.project_qkv(gqa, x, norm, qkv, qk_norms, angles, rows, cache, q, gates)

        outputs = np.concatenate([bench.get(tensor) for tensor in (q, gates) if tensor])
        stored = get_cache(bench, cache)
        assert not np.delete(stored, new_slots, axis=0).any()
        kv = unpack_kv(stored[new_slots], dims)
        return outputs.reshape(-1, gqa.head_dim), kv.reshape(-1, gqa.head_dim)

    q_error, kv_error = map(max_relative_error, *both(case, dims, 128))
    assert q_error < 2e-3
    assert kv_error < (2e-3 if dims.kv_type == "f16" else 1e-2)


VARIANTS = {
    "neighbours": ({"head_dim": 128}, {"rope_dim": 128, "rope_neox": False}),
    "halves": ({"head_dim": 80}, {"rope_dim": 80}),
    "head-norms": ({"head_dim": 256}, {"rope_dim": 256, "qk_norm": True}),
    "q8_0": ({"head_dim": 96}, {"rope_dim": 96, "rope_neox": False, "kv_type": "q8_0"}),
    "gated": ({"gated": True}, {"rope_dim": 64}),
    "gated-partial": ({"head_dim": 256, "gated": True}, {"rope_dim": 64, "qk_norm": True}),
    "partial": ({"head_dim": 128}, {"rope_dim": 64}),
    "partial-neighbours": (
        {},
        {"rope_dim": 22, "qk_norm": True, "rope_neox": False, "kv_type": "q8_0"},
    ),
    "no-rope": ({}, {"rope_dim": 0}),
    "norm-spans-heads": (
        {"n_head": 20, "norm_spans_heads": True, "gated": True},
        {"rope_dim": 32, "qk_norm": True},
    ),
    "v-norm": ({"v_norm": True}, {"rope_dim": 64}),
    "v-from-k": (
        {"n_head": 2, "head_dim": 512, "v_from_k": True, "v_norm": True},
        {"rope_dim": 512, "qk_norm": True},
    ),
}


@pytest.mark.parametrize("batch", ["decode", "mixed-with-tree"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_projection(both, variant, batch):
    layer_changes, options = VARIANTS[variant]
    check_projection(both, replace(SMALL, **layer_changes), BATCHES[batch], **options)


@gpu_only
@pytest.mark.parametrize("batch", ["decode", "late-prompt", "prompt"])
@pytest.mark.parametrize(
    ("model", "n_embd", "rope_dim", "qk_norm"),
    [
        ("gpt-oss", 3072, 64, False),
        ("qwen3.5", 2048, 64, True),
        ("glm-4.5", 5120, 64, True),
        ("gemma4-window", 2816, 256, True),
        ("gemma4-full", 2816, 512, True),
        ("minimax-m2", 3072, 64, True),
    ],
)
def test_real_projection(both, model, n_embd, rope_dim, qk_norm, batch):
    gqa = GQA_LAYERS[model]
    check_projection(both, gqa, BATCHES[batch], rope_dim=rope_dim, qk_norm=qk_norm, n_embd=n_embd)

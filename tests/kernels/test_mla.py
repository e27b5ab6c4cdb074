from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cpu.core import pack_entries, unpack_entries
from ntx_gds.backend.cuda.launch import mla as latent_shapes
from ntx_gds.backend.cuda.ops import mla as latent
from ntx_gds.backend.cuda.ops.all_ops import workspace
from ntx_gds.backend.ops.attention import MlaDims, MlaWeights
from ntx_gds.backend.ops.core import PAGE_SIZE, WEIGHT_TYPES, Dims
from ntx_gds.backend.tensor import bytes_of
from ntx_gds.errors import NtxError
from tests.support.architectures import write
from tests.support.attention_batches import BATCHES, PAGES, describe
from tests.support.backends import GPU, error, load, random_tokens, run
from tests.support.cards import CARDS


def dims_of(n_embd, heads, rank, rotated, plain, value, q_rank):
    extras = (MlaDims(plain, value, q_rank),)
    return Dims(
        n_embd,
        heads,
        1,
        rank + rotated,
        256,
        300,
        1e-5,
        rope_neox=False,
        kv_lora_rank=rank,
        extras=extras,
    )


SMALL = dims_of(256, 4, 128, 32, 64, 32, 64)
REAL = {
    "deepseek-v3": dims_of(7168, 128, 512, 64, 128, 128, 1536),
    "kimi-k2": dims_of(7168, 64, 512, 64, 128, 128, 1536),
    "v2-lite": dims_of(2048, 16, 512, 64, 128, 128, 0),
}


def compiled(limits):
    dims = REAL["deepseek-v3"]
    for each in (dims, replace(dims, kv_type="q8_0")):
        yield latent_shapes.store(each, 1536)
        yield latent_shapes.attention(limits, each, latent_shapes.FEW_QUERIES)
        yield latent_shapes.attention(limits, each, latent_shapes.MAX_QUERIES)
    yield from (latent_shapes.query(dims, 128), latent_shapes.merge(dims))
    yield latent_shapes.heads(Type.Q5_0, 128, 512, to_halves=True)
    yield latent_shapes.heads(Type.IQ2_S, 128, 512, to_halves=True, transposed=True)
    yield latent_shapes.heads(Type.Q4_K, 512, 128, to_halves=False)


def check(both, dims, sequences, up=(Type.Q8_0, Type.F16), loudness=1.0):
    """`up` has the types of the per-head matrices: one if they are joined."""
    (plain, value, q_rank), heads, rotated = (
        dims.extra(MlaDims),
        dims.heads,
        dims.head_dim - dims.kv_lora_rank,
    )

    def case(b):
        def by_head(kind, rows, columns):
            return b.layer(kind, heads * rows, columns).weight._replace(
                shape=(heads, rows, columns)
            )

        rows, filled, new = describe(b, sequences)
        before = np.full(
            (PAGES * PAGE_SIZE, dims.kv_slot_bytes), 0xFF, np.uint8
        )  # NaN where nothing was written
        entries = pack_entries(b.rng.normal(size=(len(filled) + 1, dims.head_dim)), dims)[1:]
        before[filled, : entries.shape[1]] = entries
        w = MlaWeights(
            (b.layer(Type.Q8_0, q_rank, dims.n_embd, extras=True), b.normal(q_rank, mean=1))
            if q_rank
            else None,
            b.layer(Type.Q8_0, heads * (plain + rotated), q_rank or dims.n_embd, extras=True),
            b.layer(Type.Q8_0, dims.head_dim, dims.n_embd, extras=True),
            b.normal(dims.kv_lora_rank, mean=1, std=0.3),
            (by_head(up[0], dims.kv_lora_rank, plain), by_head(up[1], value, dims.kv_lora_rank))
            if len(up) == 2
            else by_head(up[0], plain + value, dims.kv_lora_rank),
            0.7 * dims.head_dim**-0.5,
        )
        x, norm = b.normal(len(new), dims.n_embd, std=loudness), b.normal(dims.n_embd, mean=1)
        cache, out = b.put(before), b.poison(len(new), heads * value)
        b.ops.mla(x, norm, w, b.normal(len(before), rotated // 2, 2, std=0.7), rows, cache, out)
        after = b.get(cache).reshape(cache.shape)
        assert np.array_equal(np.delete(after, new, axis=0), np.delete(before, new, axis=0))
        return b.get(out).reshape(-1, value), unpack_entries(after[new], dims).reshape(len(new), -1)

    most_rows = sum(new if isinstance(new, int) else len(new) for _, new in sequences)
    (out, entries), (expected, expected_entries) = both(case, dims, most_rows)
    assert error(entries, expected_entries) < (2e-3 if dims.kv_type == "f16" else 1e-2)
    assert error(out, expected) < (
        5e-3 if dims.kv_type == "f16" else 2e-2
    )  # a rounding may move a level of 8 bits


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_batches(both, name, kv_type):
    check(both, replace(SMALL, kv_type=kv_type), BATCHES[name])


@pytest.mark.parametrize("name", ["decode", "mixed-with-tree"])
def test_joined_matrices_and_a_query_in_one_step(both, name):
    check(
        both,
        replace(SMALL, extras=(MlaDims(64, 32, 0),)),
        BATCHES[name],
        (Type.Q5_1,),
        loudness=1e6,
    )


@pytest.mark.parametrize("up", [(Type.Q5_0, Type.Q6_K), (Type.IQ2_S,)], ids=["split", "joined"])
def test_heads_as_wide_as_real_ones(both, up):
    dims = dims_of(256, 3, 512, 64, 128, 128, 64)
    for sequences in ([(150, 1)], [(60, 7)]):
        check(both, dims, sequences, up)


@pytest.mark.parametrize(
    "sequences", [[(90, 1)], [(40, 3), (0, 1)], [(30, 9)]], ids=["one", "three", "nine"]
)
@pytest.mark.parametrize("in_groups", [False, True])
def test_more_heads_than_a_block_takes(both, monkeypatch, sequences, in_groups):
    if in_groups:
        monkeypatch.setattr(latent, "_GROUP_QUERIES", 1)
    check(both, replace(SMALL, heads=70), sequences)


def test_more_tokens_than_share_a_decoding(both):
    check(both, replace(SMALL, heads=1), [(0, 150), (5, 140)])


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["gpu"], indirect=True)
@pytest.mark.parametrize("kind", sorted(WEIGHT_TYPES), ids=lambda kind: kind.name)
def test_weight_types(both, kind):
    for up in ((kind, kind), (kind,)):
        check(both, dims_of(256, 3, 256, 32, 256, 32, 64), [(20, 3)], up)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["gpu"], indirect=True)
@pytest.mark.parametrize("name", ["long-decode", "several-decodes", "mixed-with-tree"])
@pytest.mark.parametrize(
    ("model", "kv_type", "up"),
    [
        ("deepseek-v3", "f16", (Type.Q5_0, Type.Q4_K)),
        ("kimi-k2", "q8_0", (Type.Q4_K,)),
        ("v2-lite", "q8_0", (Type.F16,)),
    ],
    ids=REAL,
)
def test_real_models(both, name, model, kv_type, up):
    check(both, replace(REAL[model], kv_type=kv_type), BATCHES[name], up)


@pytest.mark.parametrize("backend", ["emulated", GPU])
def test_a_whole_model(backend, tmp_path):
    path, tokens = write(tmp_path, "deepseek2", changes={"dense_layers": 3}), random_tokens(40)
    passes = tokens[:35], tokens[35:38], tokens[38:39], tokens[39:]
    with load(path) as reference, load(path, backend) as runner:
        assert error(run(runner, *passes), run(reference, *passes)) < 1e-2


def test_long_chunks_borrow_the_workspace_of_the_products():
    dims = replace(REAL["deepseek-v3"], n_ff=18432)
    with_latent, without = (
        sum(bytes_of(kind, size) for (size,), kind in workspace(CARDS[86], each, 2048).values())
        for each in (dims, replace(dims, extras=()))
    )
    assert with_latent - without < 16 << 20


def test_sizes_that_the_kernels_cannot_take_are_refused():
    with pytest.raises(NtxError, match="latent size is 1024.*--backend cpu"):
        workspace(CARDS[86], dims_of(256, 4, 1024, 32, 64, 32, 64), 128)

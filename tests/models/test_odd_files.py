"""Bad files must be refused from their headers, and unusual ones must run."""

import numpy as np
import pytest

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from tests.support.backends import load, run
from tests.support.tiny import write_tiny


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"metadata": {"general.architecture": "mamba"}},
            "'mamba'. Supported: llama, mistral3, smollm3, qwen2, qwen3",
        ),
        (
            {"arch": "qwen2", "experts": 4},
            "a qwen2 with experts .*Those are supported only in llama, mistral3, qwen3moe",
        ),
        ({"arch": "qwen3moe"}, "expert_count is 0"),
        ({"experts": 4, "experts_used": 5}, "expert_used_count is 5"),
        (
            {"experts": 4, "metadata": {"llama.expert_count": 5}},
            "ffn_gate_inp.weight has the shape",
        ),
        (
            {"experts": 4, "drop": ["blk.1.ffn_up_exps.weight"]},
            "blk.1.ffn_up_exps.weight is missing",
        ),
        (
            {"experts": 4, "extra": {"blk.0.ffn_up_shexp.weight": np.ones((8, 256))}},
            "does not know: blk.0.ffn_up_sh",
        ),
        (
            {"arch": "granite", "extra": {"blk.0.attn_q.bias": np.ones(256)}},
            "does not know: blk.0.attn_q.bias",
        ),
        ({"arch": "granite", "metadata": {"granite.logit_scale": -1.0}}, "logit_scale is -1"),
        (
            {"arch": "granite", "metadata": {"granite.rope.scaling.finetuned": False}},
            "without RoPE",
        ),
        ({"metadata": {"llama.block_count": 4_000_000_000}}, "block_count is 4000000000"),
        ({"metadata": {"llama.attention.head_count": 0}}, "head_count is 0"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "over 3 KV heads"),
        ({"metadata": {"llama.attention.head_count_kv": [2, 0, 2]}}, "differs between layers"),
        ({"metadata": {"llama.rope.dimension_count": 32}}, "dimension_count is 32"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "longrope"),
        ({"metadata": {"llama.rope.freq_base": float("nan")}}, "freq_base is nan"),
        ({"metadata": {"llama.feed_forward_length": None}}, "feed_forward_length"),
        ({"metadata": {"llama.block_count": 2}}, "does not know: blk.2."),
        (
            {"extra": {"blk.0.attn_q_norm.weight": np.ones(64)}},
            "does not know: blk.0.attn_q_norm.weight",
        ),
        (
            {"extra": {"blk.1.ffn_up.weight": np.ones((8, 256))}},
            r"blk.1.ffn_up.weight has the shape \(8, 256\)",
        ),
        (
            {"extra": {"output_norm.weight": np.ones(256, np.float16)}},
            "output_norm.weight has the type F16",
        ),
        ({"extra": {"rope_freqs.weight": np.zeros(32)}}, "not positive"),
        ({"drop": ["blk.2.attn_v.weight"]}, "blk.2.attn_v.weight is missing"),
        ({"drop": ["token_embd.weight"]}, "no tensor token_embd.weight"),
    ],
)
def test_refused(tmp_path, change, message):
    with pytest.raises(NtxError, match=message) as caught:
        Decoder(open_gguf(write_tiny(tmp_path / "odd.gguf", **change)))
    assert "odd.gguf" in str(caught.value)


def test_a_size_may_be_listed_for_each_layer(tmp_path):
    keys = {"llama.attention.head_count_kv": [2, 2, 2]}
    plain_path = write_tiny(tmp_path / "plain.gguf", kv_heads=2)
    listed_path = write_tiny(tmp_path / "listed.gguf", kv_heads=2, metadata=keys)
    with load(plain_path) as plain, load(listed_path) as listed:
        assert np.array_equal(run(listed, [1, 2, 3]), run(plain, [1, 2, 3]))


@pytest.mark.parametrize("layers_in_file", [3, 4])
def test_mtp_layers_do_not_run(tmp_path, layers_in_file):
    keys = {"llama.block_count": 4, "llama.nextn_predict_layers": 1}
    tail = {"blk.3.nextn.enorm.weight": np.ones(256)} if layers_in_file == 4 else {}
    plain_path = write_tiny(tmp_path / "plain.gguf")
    tail_path = write_tiny(tmp_path / "tail.gguf", layers=layers_in_file, metadata=keys, extra=tail)
    with load(plain_path) as plain, load(tail_path) as with_tail:
        assert np.array_equal(run(with_tail, [1, 2, 3]), run(plain, [1, 2, 3]))

"""A MoE's limits and its table of experts are read from the file, and checked."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.activation import SWIGLU, Activation
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.blocks.moe import MoE
from ntx_gds.models.blocks.moe_config import read_softmax_moe, with_swiglu_limits
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.tensor_map import TensorMap
from ntx_gds.weights.self_draft import describe_copy
from tests.support.tiny import VOCAB, write_tiny

N_EMBD = 64
TABLE = "blk.0.ffn_gate_tid2eid.weight"


def open_moe(folder, **options):
    sizes = {"layers": 2, "n_embd": N_EMBD, "heads": 1, "kv_heads": 1, "n_ff": 32, "experts": 32}
    return open_gguf(write_tiny(folder / "m.gguf", **sizes, **options))


def limits_of_second_layer(folder, **keys):
    file = open_moe(folder, metadata={f"llama.{key}": value for key, value in keys.items()})
    metadata = Metadata(file)
    config = read_softmax_moe(metadata, n_ff_key="feed_forward_length")
    config = with_swiglu_limits(config, metadata, layer=1)
    return config.activation, config.shared_activation


def build_with_table(folder, table):
    file = open_moe(folder, experts_used=table.shape[1], extra={TABLE: table.astype(np.int32)})
    config = read_softmax_moe(Metadata(file), n_ff_key="feed_forward_length")
    tensors = TensorMap(file, dict(file.tensors), N_EMBD).layer(0)
    return tensors, MoE(tensors, N_EMBD, config._replace(lookup_tokens=VOCAB))


def test_limits_are_for_all_layers_or_for_each(tmp_path):
    ten = Activation(limit=10)
    assert limits_of_second_layer(tmp_path) == (SWIGLU, SWIGLU)
    assert limits_of_second_layer(tmp_path, swiglu_clamp_exp=10.0) == (ten, ten)
    keys = {"swiglu_clamp_exp": [3.0, 10.0], "swiglu_clamp_shexp": [4.0, 0.0]}
    assert limits_of_second_layer(tmp_path, **keys) == (ten, SWIGLU)


@pytest.mark.parametrize("value", [[10.0], float("nan"), "ten"])
def test_a_bad_limit_is_named(tmp_path, value):
    with pytest.raises(NtxError, match="swiglu_clamp_exp"):
        limits_of_second_layer(tmp_path, swiglu_clamp_exp=value)


@pytest.mark.parametrize("expert", [-1, 32])
def test_a_table_must_name_experts_that_exist(tmp_path, expert):
    table = np.ones((VOCAB, 2))
    table[-1, 1] = expert
    with pytest.raises(NtxError, match=f"{TABLE} names expert {expert}, outside 0 to 31"):
        build_with_table(tmp_path, table)


def test_a_self_draft_does_not_quantize_the_table(tmp_path):
    tensors, moe = build_with_table(tmp_path, np.ones((VOCAB, 32)))
    table = tensors.unit("ffn", moe.claimed).tensors()["ffn_gate_tid2eid.weight"]
    assert describe_copy(table, address=0).type == Type.I32

"""Lists the tensors that a transformers checkpoint must have, and maps them to GGUF's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from ntx_gds.hub.convert.hf_config import HFConfig, HFMoEConfig

LM_HEAD = "lm_head.weight"


class _MoENames(NamedTuple):
    """Holds transformers' names for the weights of an MoE layer."""

    router: str
    gate: str
    up: str
    down: str


# The keys are GGUF's architectures. To GGUF, Mixtral is a Llama.
_MOE_NAMES = {
    "llama": _MoENames(
        router="block_sparse_moe.gate.weight",
        gate="block_sparse_moe.experts.{expert}.w1.weight",
        up="block_sparse_moe.experts.{expert}.w3.weight",
        down="block_sparse_moe.experts.{expert}.w2.weight",
    ),
    "qwen3moe": _MoENames(
        router="mlp.gate.weight",
        gate="mlp.experts.{expert}.gate_proj.weight",
        up="mlp.experts.{expert}.up_proj.weight",
        down="mlp.experts.{expert}.down_proj.weight",
    ),
    "granitemoe": _MoENames(
        router="block_sparse_moe.router.layer.weight",
        gate="block_sparse_moe.input_linear.weight",
        up="block_sparse_moe.input_linear.weight",
        down="block_sparse_moe.output_linear.weight",
    ),
}


class TensorPart(NamedTuple):
    """Names some rows of a checkpoint's tensor, counted as `as_matrix_shape` counts them."""

    hf_name: str
    hf_shape: tuple[int, ...]
    rows: range


@dataclass(frozen=True)
class TensorMapping:
    """Says how a GGUF tensor is made from the checkpoint's tensors."""

    hf_name: str  # It has `{expert}` in it if each expert is a tensor of its own.
    gguf_name: str
    shape: tuple[int, ...]  # in the GGUF
    # The two halves of each head's rows are interleaved, for a RoPE that pairs neighbouring rows.
    permute: bool = False
    # Where gate and up are fused, this is the half of each expert's rows to take: 0 or 1.
    fused_half: int | None = None

    def parts(self) -> Iterator[TensorPart]:
        """Yields the checkpoint's rows, in the order in which they make up the GGUF tensor."""
        if self.fused_half is not None:
            n_expert, num_rows, num_columns = self.shape
            fused_shape = (n_expert, 2 * num_rows, num_columns)
            for expert in range(n_expert):
                start = (2 * expert + self.fused_half) * num_rows
                yield TensorPart(self.hf_name, fused_shape, range(start, start + num_rows))
        elif "{expert}" in self.hf_name:
            n_expert, num_rows, num_columns = self.shape
            for expert in range(n_expert):
                hf_name = self.hf_name.format(expert=expert)
                yield TensorPart(hf_name, (num_rows, num_columns), range(num_rows))
        else:
            num_rows = as_matrix_shape(self.shape)[0]
            yield TensorPart(self.hf_name, self.shape, range(num_rows))


def as_matrix_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Treats a stack of matrices as one tall matrix. A vector stays, with its values for rows."""
    if len(shape) < 3:
        return shape
    return (prod(shape[:-1]), shape[-1])


def tensor_mappings(config: HFConfig, *, with_lm_head: bool) -> list[TensorMapping]:
    """Lists all the model's tensors, in the order in which a forward pass uses them."""
    embedding_shape = (config.vocab_size, config.n_embd)
    layer_mappings = _attention_mappings(config) + _ffn_mappings(config)

    mappings = [TensorMapping("model.embed_tokens.weight", "token_embd.weight", embedding_shape)]
    for layer in range(config.n_layer):
        for mapping in layer_mappings:
            hf_name = f"model.layers.{layer}.{mapping.hf_name}"
            gguf_name = f"blk.{layer}.{mapping.gguf_name}"
            mappings.append(replace(mapping, hf_name=hf_name, gguf_name=gguf_name))
    mappings.append(TensorMapping("model.norm.weight", "output_norm.weight", (config.n_embd,)))
    if with_lm_head:
        mappings.append(TensorMapping(LM_HEAD, "output.weight", embedding_shape))
    return mappings


def is_derived(hf_name: str) -> bool:
    """Recognises the RoPE frequencies in old checkpoints, which transformers too recomputes."""
    return hf_name.endswith(".rotary_emb.inv_freq")


def _attention_mappings(config: HFConfig) -> list[TensorMapping]:
    n_embd = config.n_embd
    head_dim = config.head_dim
    q_dim = config.n_head * head_dim
    kv_dim = config.n_head_kv * head_dim
    permute = not config.rope_neox
    mappings = [
        TensorMapping("input_layernorm.weight", "attn_norm.weight", (n_embd,)),
        TensorMapping("self_attn.q_proj.weight", "attn_q.weight", (q_dim, n_embd), permute),
        TensorMapping("self_attn.k_proj.weight", "attn_k.weight", (kv_dim, n_embd), permute),
        TensorMapping("self_attn.v_proj.weight", "attn_v.weight", (kv_dim, n_embd)),
        TensorMapping("self_attn.o_proj.weight", "attn_output.weight", (n_embd, q_dim)),
    ]
    if config.arch == "qwen2":
        mappings += [
            TensorMapping("self_attn.q_proj.bias", "attn_q.bias", (q_dim,)),
            TensorMapping("self_attn.k_proj.bias", "attn_k.bias", (kv_dim,)),
            TensorMapping("self_attn.v_proj.bias", "attn_v.bias", (kv_dim,)),
        ]
    if config.arch in ("qwen3", "qwen3moe"):
        mappings += [
            TensorMapping("self_attn.q_norm.weight", "attn_q_norm.weight", (head_dim,)),
            TensorMapping("self_attn.k_norm.weight", "attn_k_norm.weight", (head_dim,)),
        ]
    return mappings


def _ffn_mappings(config: HFConfig) -> list[TensorMapping]:
    n_embd = config.n_embd
    norm = TensorMapping("post_attention_layernorm.weight", "ffn_norm.weight", (n_embd,))
    if config.moe:
        return [norm, *_moe_mappings(_MOE_NAMES[config.arch], config.moe, n_embd)]
    return [
        norm,
        TensorMapping("mlp.gate_proj.weight", "ffn_gate.weight", (config.n_ff, n_embd)),
        TensorMapping("mlp.up_proj.weight", "ffn_up.weight", (config.n_ff, n_embd)),
        TensorMapping("mlp.down_proj.weight", "ffn_down.weight", (n_embd, config.n_ff)),
    ]


def _moe_mappings(names: _MoENames, moe: HFMoEConfig, n_embd: int) -> list[TensorMapping]:
    up_shape = (moe.n_expert, moe.n_ff, n_embd)
    down_shape = (moe.n_expert, n_embd, moe.n_ff)
    router = TensorMapping(names.router, "ffn_gate_inp.weight", (moe.n_expert, n_embd))
    gate = TensorMapping(names.gate, "ffn_gate_exps.weight", up_shape)
    up = TensorMapping(names.up, "ffn_up_exps.weight", up_shape)
    down = TensorMapping(names.down, "ffn_down_exps.weight", down_shape)
    if names.gate == names.up:
        gate = replace(gate, fused_half=0)
        up = replace(up, fused_half=1)
    return [router, gate, up, down]

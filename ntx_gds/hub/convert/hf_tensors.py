"""Which tensors a transformers model must have, and what GGUF calls them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from ntx_gds.hub.convert.hf_config import HFConfig, HFExperts

OUTPUT = "lm_head.weight"


class Part(NamedTuple):
    """Rows of a stored tensor. Here a vector's values are its rows, and a stack of matrices is one tall matrix."""

    source: str
    source_shape: tuple[int, ...]
    rows: range


@dataclass(frozen=True)
class Expected:
    source: str  # transformers' name, with {expert} where each expert is stored by itself
    name: str  # GGUF's
    shape: tuple[int, ...]
    interleave: bool = False  # the two halves of each head's rows, so that rope turns neighbours
    half: int | None = None  # which half of each expert's rows, where gate and up are stored as one

    def parts(self) -> Iterator[Part]:
        """In the order in which they make up the tensor."""
        if self.half is not None:
            experts, rows, columns = self.shape
            for start in range(self.half * rows, 2 * experts * rows, 2 * rows):
                yield Part(self.source, (experts, 2 * rows, columns), range(start, start + rows))
        elif "{expert}" in self.source:
            for expert in range(self.shape[0]):
                yield Part(self.source.format(expert=expert), self.shape[1:], range(self.shape[1]))
        else:
            yield Part(self.source, self.shape, range(flattened(self.shape)[0]))


def flattened(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) < 3 else (prod(shape[:-1]), shape[-1])


def expected_tensors(config: HFConfig, with_output: bool) -> list[Expected]:
    """In the order in which a pass uses them."""
    layer = [*_attention(config), *_feed_forward(config)]
    tensors = [
        Expected("model.embed_tokens.weight", "token_embd.weight", (config.vocab, config.n_embd))
    ]
    for index in range(config.layers):
        tensors += (
            replace(t, source=f"model.layers.{index}.{t.source}", name=f"blk.{index}.{t.name}")
            for t in layer
        )
    tensors.append(Expected("model.norm.weight", "output_norm.weight", (config.n_embd,)))
    if with_output:
        tensors.append(Expected(OUTPUT, "output.weight", (config.vocab, config.n_embd)))
    return tensors


def is_derived(name: str) -> bool:
    """Old checkpoints store the rope frequencies, which transformers itself recomputes from the configuration."""
    return name.endswith(".rotary_emb.inv_freq")


def _attention(config: HFConfig) -> Iterator[Expected]:
    n_embd, q, kv = config.n_embd, config.heads * config.head_dim, config.kv_heads * config.head_dim
    yield Expected("input_layernorm.weight", "attn_norm.weight", (n_embd,))
    yield Expected(
        "self_attn.q_proj.weight",
        "attn_q.weight",
        (q, n_embd),
        interleave=config.rotates_neighbours,
    )
    yield Expected(
        "self_attn.k_proj.weight",
        "attn_k.weight",
        (kv, n_embd),
        interleave=config.rotates_neighbours,
    )
    yield Expected("self_attn.v_proj.weight", "attn_v.weight", (kv, n_embd))
    yield Expected("self_attn.o_proj.weight", "attn_output.weight", (n_embd, q))
    if config.arch == "qwen2":
        for part, size in (("q", q), ("k", kv), ("v", kv)):
            yield Expected(f"self_attn.{part}_proj.bias", f"attn_{part}.bias", (size,))
    if config.arch in ("qwen3", "qwen3moe"):
        for part in "qk":
            yield Expected(
                f"self_attn.{part}_norm.weight", f"attn_{part}_norm.weight", (config.head_dim,)
            )


def _feed_forward(config: HFConfig) -> Iterator[Expected]:
    yield Expected("post_attention_layernorm.weight", "ffn_norm.weight", (config.n_embd,))
    if config.experts:
        yield from _experts(config.arch, config.experts, config.n_embd)
    else:
        yield Expected("mlp.gate_proj.weight", "ffn_gate.weight", (config.n_ff, config.n_embd))
        yield Expected("mlp.up_proj.weight", "ffn_up.weight", (config.n_ff, config.n_embd))
        yield Expected("mlp.down_proj.weight", "ffn_down.weight", (config.n_embd, config.n_ff))


def _experts(arch: str, experts: HFExperts, n_embd: int) -> Iterator[Expected]:
    module, router, gate, up, down = {
        "llama": (
            "block_sparse_moe",
            "gate",
            *(f"experts.{{expert}}.w{number}" for number in (1, 3, 2)),
        ),
        "qwen3moe": (
            "mlp",
            "gate",
            *(f"experts.{{expert}}.{part}_proj" for part in ("gate", "up", "down")),
        ),
        "granitemoe": (
            "block_sparse_moe",
            "router.layer",
            "input_linear",
            "input_linear",
            "output_linear",
        ),
    }[arch]
    inward = (experts.count, experts.n_ff, n_embd)
    yield Expected(f"{module}.{router}.weight", "ffn_gate_inp.weight", (experts.count, n_embd))
    yield Expected(
        f"{module}.{gate}.weight", "ffn_gate_exps.weight", inward, half=0 if gate == up else None
    )
    yield Expected(
        f"{module}.{up}.weight", "ffn_up_exps.weight", inward, half=1 if gate == up else None
    )
    yield Expected(
        f"{module}.{down}.weight", "ffn_down_exps.weight", (experts.count, n_embd, experts.n_ff)
    )

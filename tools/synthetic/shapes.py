"""The sizes of models, and the metadata and tensors that follow from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Sizes = dict[str, tuple[int, ...]]

ROUTER = "ffn_gate_inp.weight"
GRANITE_MULTIPLIERS = {
    "embedding_scale": 3.0,
    "residual_scale": 0.6,
    "attention.scale": 0.2,
    "logit_scale": 0.9,
}


@dataclass(frozen=True)
class Shape:
    layers: int
    n_embd: int
    heads: int
    kv_heads: int
    head_dim: int
    n_ff: int  # of one expert, where there are experts
    arch: str = "llama"
    vocab: int = 128_256
    context: int = 131_072
    rope_base: float = 500_000.0
    rope_factor: float | None = None  # Llama 3's scaling
    tied: bool = False
    experts: int = 0
    experts_used: int = 0
    branch: float = 1.0  # scales what each block adds to the residual stream
    with_mtp: bool = False  # a multi-token-prediction layer follows the others

    def metadata(self) -> dict[str, Any]:
        keys = self._keys() | (
            {"block_count": self.layers + 1, "nextn_predict_layers": 1} if self.with_mtp else {}
        )
        return {"general.architecture": self.arch} | {
            f"{self.arch}.{key}": value for key, value in keys.items()
        }

    def _keys(self) -> dict[str, Any]:
        sizes = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.n_embd,
            "feed_forward_length": self.n_ff,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": self.rope_base,
        }
        if self.experts:
            sizes |= {"expert_count": self.experts, "expert_used_count": self.experts_used}
        if self.arch == "qwen3moe":
            sizes |= {
                "expert_feed_forward_length": self.n_ff,
                "feed_forward_length": self.n_ff * self.experts_used,
            }
        if self.arch.startswith("granite"):
            sizes |= GRANITE_MULTIPLIERS
        if not self.arch.startswith("qwen"):
            sizes |= {"rope.dimension_count": self.head_dim, "vocab_size": self.vocab}
        return sizes

    def tensors(self) -> Sizes:
        """In llama-quantize's order: those outside the layers, then layer by layer, each group sorted by name."""
        outer = {
            "output_norm.weight": (self.n_embd,),
            "token_embd.weight": (self.vocab, self.n_embd),
        }
        if not self.tied:
            outer["output.weight"] = (self.vocab, self.n_embd)
        if self.rope_factor:
            outer["rope_freqs.weight"] = (self.head_dim // 2,)
        layers = [
            self._attention(index) | self._feed_forward(index)
            for index in range(self.layers + self.with_mtp)
        ]
        if self.with_mtp:
            layers[-1] |= {
                f"nextn.{name}norm.weight": (self.n_embd,) for name in ("e", "h", "shared_head_")
            }
            layers[-1]["nextn.eh_proj.weight"] = (self.n_embd, 2 * self.n_embd)
        inner = {
            f"blk.{index}.{name}": layer[name]
            for index, layer in enumerate(layers)
            for name in sorted(layer)
        }
        return dict(sorted(outer.items())) | inner

    def _attention(self, index: int) -> Sizes:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: Sizes = {
            "attn_norm.weight": (self.n_embd,),
            "attn_q.weight": (q, self.n_embd),
            "attn_k.weight": (kv, self.n_embd),
            "attn_v.weight": (kv, self.n_embd),
            "attn_output.weight": (self.n_embd, q),
        }
        if self.arch == "qwen2":
            layer |= self._biases()
        return layer | (self._head_norms() if self.arch in ("qwen3", "qwen3moe") else {})

    def _biases(self) -> Sizes:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {"attn_q.bias": (q,), "attn_k.bias": (kv,), "attn_v.bias": (kv,)}

    def _head_norms(self) -> Sizes:
        return {"attn_q_norm.weight": (self.head_dim,), "attn_k_norm.weight": (self.head_dim,)}

    def _feed_forward(self, index: int) -> Sizes:
        norm: Sizes = {"ffn_norm.weight": (self.n_embd,)}
        if not self.experts:
            return norm | gated("", self.n_embd, self.n_ff)
        return (
            norm
            | gated("_exps", self.n_embd, self.n_ff, self.experts)
            | {ROUTER: (self.experts, self.n_embd)}
        )

    def floats(
        self, name: str, sizes: tuple[int, ...], rng: np.random.Generator, spread: float
    ) -> np.ndarray:
        """Values for a tensor that `is_small`."""
        if name.endswith(
            ".ssm_a"
        ):  # some heads forget within a few tokens, and some remember hundreds
            values = -np.exp(rng.permutation(np.linspace(-6, 0, sizes[0])))
        elif name.endswith((".ssm_conv1d.weight", ".ffn_gate_inp_shexp.weight")):
            values = rng.normal(0, sizes[-1] ** -0.5, sizes)
        elif name.endswith((".attn_output.bias", ".ffn_down_exps.bias")):
            values = rng.normal(0, self.branch * spread, sizes)
        else:
            values = rng.normal(0 if name.endswith(".bias") else 1, spread, sizes)
        return np.asarray(values, np.float32)

    def std(self, matrix: str, columns: int) -> float:
        """A deviation for that matrix's weights which keeps activations near 1 and spreads logits by about 2."""
        if matrix == "token_embd.weight" and not self.tied:
            return 1.0
        if any(part in matrix for part in (".attn_output.", ".ssm_out.", ".ffn_down")):
            return float(self.branch * columns**-0.5)
        return float((2 if matrix in ("output.weight", "token_embd.weight") else 1) * columns**-0.5)


def is_small(name: str, sizes: tuple[int, ...]) -> bool:
    """Whether it is no matrix of weights, and so is never quantised."""
    return len(sizes) == 1 or name.endswith((".bias", ".ssm_conv1d.weight"))


def gated(suffix: str, n_embd: int, size: int, *stack: int) -> Sizes:
    sizes = {"gate": (size, n_embd), "up": (size, n_embd), "down": (n_embd, size)}
    return {f"ffn_{part}{suffix}.weight": (*stack, *shape) for part, shape in sizes.items()}

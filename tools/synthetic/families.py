"""Shapes whose layers are not Llama's. The defaults are the real models' own."""

from dataclasses import dataclass
from typing import Any

from tools.synthetic.shapes import ROUTER, Shape, Sizes, gated


def _yarn(factor: float, original_context: int) -> dict[str, Any]:
    settings = {"type": "yarn", "factor": factor, "original_context_length": original_context}
    return {f"rope.scaling.{key}": value for key, value in settings.items()}


@dataclass(frozen=True)
class Qwen35(Shape):
    """`arch` is qwen35 or qwen35moe."""

    rope_size: int = 64
    interval: int = 4  # of full attention
    key_heads: int = 16
    value_heads: int = 32
    state_size: int = 128
    taps: int = 4
    shared: int = 512

    def _keys(self) -> dict[str, Any]:
        pairs = self.rope_size // 2
        keys = super()._keys() | {
            "rope.dimension_count": self.rope_size,
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
            "full_attention_interval": self.interval,
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * self.state_size,
        }
        if self.experts:
            keys["expert_feed_forward_length"] = keys.pop("feed_forward_length")
            keys["expert_shared_feed_forward_length"] = self.shared
        return keys

    def _attention(self, index: int) -> Sizes:
        if (index + 1) % self.interval == 0 or index >= self.layers:
            with_gates = {"attn_q.weight": (2 * self.heads * self.head_dim, self.n_embd)}
            return super()._attention(index) | with_gates | self._head_norms()
        values = self.value_heads * self.state_size
        channels = values + 2 * self.key_heads * self.state_size
        return {
            "attn_norm.weight": (self.n_embd,),
            "attn_qkv.weight": (channels, self.n_embd),
            "attn_gate.weight": (values, self.n_embd),
            "ssm_conv1d.weight": (channels, self.taps),
            "ssm_alpha.weight": (self.value_heads, self.n_embd),
            "ssm_beta.weight": (self.value_heads, self.n_embd),
            "ssm_dt.bias": (self.value_heads,),
            "ssm_a": (self.value_heads,),
            "ssm_norm.weight": (self.state_size,),
            "ssm_out.weight": (self.n_embd, values),
        }

    def _feed_forward(self, index: int) -> Sizes:
        layer = super()._feed_forward(index)
        layer["post_attention_norm.weight"] = layer.pop("ffn_norm.weight")
        if self.experts:
            layer |= gated("_shexp", self.n_embd, self.shared) | {
                "ffn_gate_inp_shexp.weight": (self.n_embd,)
            }
        return layer


@dataclass(frozen=True)
class GptOss(Shape):
    arch: str = "gpt-oss"
    window: int = 128
    yarn: tuple[float, int] = (32.0, 4096)

    def _keys(self) -> dict[str, Any]:
        own = {"attention.sliding_window": self.window, "expert_feed_forward_length": self.n_ff}
        return super()._keys() | own | _yarn(*self.yarn)

    def _attention(self, index: int) -> Sizes:
        own = {"attn_output.bias": (self.n_embd,), "attn_sinks.weight": (self.heads,)}
        return super()._attention(index) | self._biases() | own

    def _feed_forward(self, index: int) -> Sizes:
        matrices = gated("_exps", self.n_embd, self.n_ff, self.experts) | {
            ROUTER: (self.experts, self.n_embd)
        }
        biases = {name.replace("weight", "bias"): shape[:-1] for name, shape in matrices.items()}
        return matrices | biases | {"post_attention_norm.weight": (self.n_embd,)}


@dataclass(frozen=True)
class Scored(Shape):
    """With DeepSeek's feed-forward blocks."""

    dense_layers: int = 1
    dense_ffn: int = 18432
    shared_experts: int = 1
    groups: tuple[int, int] = (1, 1)  # in all, and used
    weights_scale: float = 2.5
    normalise: bool = True

    def _keys(self) -> dict[str, Any]:
        return super()._keys() | {
            "feed_forward_length": self.dense_ffn,
            "expert_feed_forward_length": self.n_ff,
            "leading_dense_block_count": self.dense_layers,
            "expert_shared_count": self.shared_experts,
            "expert_group_count": self.groups[0],
            "expert_group_used_count": self.groups[1],
            "expert_gating_func": 2,
            "expert_weights_scale": self.weights_scale,
            "expert_weights_norm": self.normalise,
        }

    def _feed_forward(self, index: int) -> Sizes:
        if index < self.dense_layers:
            return gated("", self.n_embd, self.dense_ffn) | {"ffn_norm.weight": (self.n_embd,)}
        shared = gated("_shexp", self.n_embd, self.shared_experts * self.n_ff)
        return super()._feed_forward(index) | shared | {"exp_probs_b.bias": (self.experts,)}


@dataclass(frozen=True)
class Glm4Moe(Scored):
    arch: str = "glm4moe"
    head_norms: bool = True

    def _keys(self) -> dict[str, Any]:
        return super()._keys() | {"rope.dimension_count": self.head_dim // 2}

    def _attention(self, index: int) -> Sizes:
        return (
            super()._attention(index)
            | self._biases()
            | (self._head_norms() if self.head_norms else {})
        )

    def _feed_forward(self, index: int) -> Sizes:
        layer = super()._feed_forward(index)
        layer["post_attention_norm.weight"] = layer.pop("ffn_norm.weight")
        return layer


@dataclass(frozen=True)
class DeepSeek2(Scored):
    """`head_size` is a key's, rotated part included."""

    arch: str = "deepseek2"
    rope_size: int = 64
    value_size: int = 128
    q_rank: int = 1536
    latent: int = 512
    yarn: tuple[float, int] = (40.0, 4096)
    mscale: float = 1.0  # transformers' mscale_all_dim
    joined: bool = False  # the layout of older files

    def _keys(self) -> dict[str, Any]:
        keys = super()._keys() | _yarn(*self.yarn)
        keys |= {
            "attention.head_count_kv": self.heads,
            "attention.value_length": self.value_size,
            "attention.q_lora_rank": self.q_rank,
            "attention.kv_lora_rank": self.latent,
            "rope.dimension_count": self.rope_size,
            "rope.scaling.yarn_log_multiplier": 0.1 * self.mscale,
        }
        if not self.joined:
            keys |= {
                "attention.head_count_kv": 1,
                "attention.key_length": self.latent + self.rope_size,
                "attention.value_length": self.latent,
                "attention.key_length_mla": self.head_dim,
                "attention.value_length_mla": self.value_size,
            }
        return keys

    def _attention(self, index: int) -> Sizes:
        plain, q = self.head_dim - self.rope_size, self.heads * self.head_dim
        layer: Sizes = {
            "attn_norm.weight": (self.n_embd,),
            "attn_kv_a_mqa.weight": (self.latent + self.rope_size, self.n_embd),
            "attn_kv_a_norm.weight": (self.latent,),
            "attn_output.weight": (self.n_embd, self.heads * self.value_size),
        }
        if self.q_rank:
            layer |= {
                "attn_q_a.weight": (self.q_rank, self.n_embd),
                "attn_q_b.weight": (q, self.q_rank),
            }
            layer["attn_q_a_norm.weight"] = (self.q_rank,)
        else:
            layer["attn_q.weight"] = (q, self.n_embd)
        if self.joined:
            return layer | {
                "attn_kv_b.weight": (self.heads * (plain + self.value_size), self.latent)
            }
        layer["attn_k_b.weight"] = (self.heads, self.latent, plain)
        return layer | {"attn_v_b.weight": (self.heads, self.value_size, self.latent)}

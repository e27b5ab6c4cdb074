"""Reads a transformers `config.json`, refusing whatever the converted GGUF would get wrong."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ntx_gds.errors import NtxError
from ntx_gds.hub.convert.hf_files import CONFIG, read_json
from ntx_gds.hub.convert.rope_factors import llama3_rope_factors

_ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "granite": "granite",
    "granitemoe": "granitemoe",
}
# What transformers assumes for absent keys, where that depends on the model type.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {"max_position_embeddings": 32_768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32_768, "sliding_window": 4096, "head_dim": 128},
    "mixtral": {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
    },
    "qwen3_moe": {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "norm_topk_prob": False,
    },
    "granite": {"max_position_embeddings": 2048},
    "granitemoe": {"max_position_embeddings": 2048},
}
# Settings that change the arithmetic, each with the only value that we can convert.
_FIXED: dict[str, Any] = {
    "quantization_config": None,
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_GRANITE_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}
_MAX_SIZE = 1 << 24
_MAX_LAYERS = _MAX_EXPERTS = 4096


@dataclass(frozen=True)
class HFExperts:
    count: int
    used: int  # by a token
    n_ff: int


@dataclass(frozen=True)
class HFConfig:
    arch: str  # GGUF's name
    layers: int
    n_embd: int
    n_ff: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    window: int | None  # of sliding attention, if shorter than the context
    norm_epsilon: float
    tied: bool
    rope_base: float
    rope_linear: float | None
    rope_factors: NDArray[np.float32] | None
    experts: HFExperts | None
    multipliers: dict[str, float]  # by GGUF's keys

    @property
    def rotates_neighbours(self) -> bool:
        """In the GGUF. transformers always rotates row i of a head with row i + head_size / 2."""
        return not self.arch.startswith("qwen")

    def metadata(self) -> dict[str, Any]:
        keys: dict[str, Any] = {
            "block_count": self.layers,
            "context_length": self.window
            or self.context,  # within one window, sliding attention is plain attention
            "embedding_length": self.n_embd,
            "feed_forward_length": self.n_ff,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.norm_epsilon,
            "rope.freq_base": self.rope_base,
            **self.multipliers,
        }
        if self.experts:
            keys |= {"expert_count": self.experts.count, "expert_used_count": self.experts.used}
        if self.experts and self.arch == "qwen3moe":
            keys["expert_feed_forward_length"] = self.experts.n_ff
        if self.rope_linear:
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": self.rope_linear}
        if self.rotates_neighbours:
            keys |= {"vocab_size": self.vocab, "rope.dimension_count": self.head_dim}
        return {"general.architecture": self.arch} | {
            f"{self.arch}.{key}": value for key, value in keys.items()
        }


@dataclass(frozen=True)
class _Settings:
    path: Path
    values: dict[str, Any]

    def size(self, key: str, default: int | None = None, limit: int = _MAX_SIZE) -> int:
        value = self.number(key, default, limit)
        if not value.is_integer():
            raise self.refuse(key, "it must be a whole number")
        return int(value)

    def number(self, key: str, default: float | None = None, limit: float = 1e30) -> float:
        value = default if self.values.get(key) is None else self.values[key]
        if not isinstance(value, int | float) or not 0 < value <= limit:
            raise self.refuse(key, f"it must be a positive number, at most {limit:,}")
        return float(value)

    def refuse(self, key: str, why: str) -> NtxError:
        found = (
            f"sets {key} to {self.values[key]!r:.200}" if key in self.values else f"has no {key}"
        )
        return NtxError(f"{self.path} {found}: {why}. Use a GGUF of this model, or another model.")


def read_config(folder: Path) -> HFConfig:
    settings = _read_settings(folder / CONFIG)
    arch = _ARCHITECTURES[settings.values["model_type"]]
    n_embd, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    head_dim, context = (
        settings.size("head_dim", n_embd // heads),
        settings.size("max_position_embeddings"),
    )
    if head_dim % 2:
        raise settings.refuse("head_dim", "rope needs an even size")
    scaling = _rope_scaling(settings, arch)
    multipliers = _GRANITE_MULTIPLIERS if arch.startswith("granite") else {}
    return HFConfig(
        arch=arch,
        layers=settings.size("num_hidden_layers", limit=_MAX_LAYERS),
        n_embd=n_embd,
        n_ff=settings.size("intermediate_size"),
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_dim=head_dim,
        vocab=settings.size("vocab_size"),
        context=context,
        window=_window(settings, context),
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        tied=bool(settings.values.get("tie_word_embeddings")),
        rope_base=settings.number("rope_theta"),
        rope_linear=settings.number("factor") if scaling == "linear" else None,
        rope_factors=_llama3_factors(settings, head_dim) if scaling == "llama3" else None,
        experts=_experts(settings),
        multipliers={key: settings.number(name, 1) for key, name in multipliers.items()},
    )


def _read_settings(path: Path) -> _Settings:
    """The rope settings, which transformers 4 and 5 nest differently, are raised to the top level."""
    if not path.is_file():
        raise NtxError(
            f"{path} is missing. Conversion needs the model's configuration beside its weights."
        )
    given = _Settings(path, read_json(path))
    model_type = str(given.values.get("model_type"))
    if model_type not in _ARCHITECTURES:
        raise given.refuse("model_type", f"only {', '.join(_ARCHITECTURES)} can be converted")
    rope_key = "rope_scaling" if given.values.get("rope_scaling") else "rope_parameters"
    rope = given.values.get(rope_key) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise given.refuse(rope_key, "all layers must share one kind of rope")
    scaling = {"rope_type": rope.get("type", "default")}
    settings = _Settings(
        path, {"rope_theta": 10_000} | _DEFAULTS[model_type] | given.values | scaling | rope
    )
    for key, supported in _FIXED.items():
        if settings.values.get(key) not in (None, supported):
            raise settings.refuse(key, "conversion does not support that")
    return settings


def _experts(settings: _Settings) -> HFExperts | None:
    model_type = settings.values["model_type"]
    if model_type not in ("mixtral", "qwen3_moe", "granitemoe"):
        return None
    if model_type == "qwen3_moe" and not settings.values["norm_topk_prob"]:
        raise settings.refuse(
            "norm_topk_prob", "in a GGUF the weights of a token's experts add up to 1"
        )
    count = settings.size(
        "num_experts" if "num_experts" in settings.values else "num_local_experts",
        limit=_MAX_EXPERTS,
    )
    n_ff = settings.size(
        "moe_intermediate_size" if model_type == "qwen3_moe" else "intermediate_size"
    )
    return HFExperts(count, settings.size("num_experts_per_tok", limit=count), n_ff)


def _rope_scaling(settings: _Settings, arch: str) -> str:
    supported = ("default", "linear", "llama3") if arch == "llama" else ("default", "linear")
    if settings.values["rope_type"] not in supported:
        raise settings.refuse("rope_type", f"only {', '.join(supported)} can be converted")
    return str(settings.values["rope_type"])


def _llama3_factors(settings: _Settings, head_dim: int) -> NDArray[np.float32]:
    keys = ("rope_theta", "factor", "low_freq_factor", "high_freq_factor")
    base, factor, low, high = map(settings.number, keys)
    return llama3_rope_factors(
        head_dim, base, factor, low, high, settings.size("original_max_position_embeddings")
    )


def _window(settings: _Settings, context: int) -> int | None:
    if settings.values["model_type"] not in ("mistral", "mixtral") and not settings.values.get(
        "use_sliding_window"
    ):
        return None
    window = settings.size("sliding_window", context)
    return window if window < context else None

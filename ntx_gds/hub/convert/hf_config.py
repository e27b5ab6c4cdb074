"""Reads a transformers `config.json`, and refuses whatever the converted GGUF would get wrong."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ntx_gds.errors import NtxError
from ntx_gds.hub.convert.hf_files import CONFIG, read_json
from ntx_gds.hub.convert.rope_factors import llama3_rope_factors

# This maps transformers' `model_type` to GGUF's `general.architecture`.
_ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "granite": "granite",
    "granitemoe": "granitemoe",
}
_MOE_MODEL_TYPES = ("mixtral", "qwen3_moe", "granitemoe")
# transformers assumes these values for absent keys, depending on the model type.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "smollm3": {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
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
_DEFAULT_ROPE_THETA = 10_000
_SMOLLM3_NO_ROPE_INTERVAL = 4  # A GGUF that states no pattern has this one.
_DEFAULT_RMS_NORM_EPS = 1e-6
_DEFAULT_MAX_WINDOW_LAYERS = 28
_LAYER_TYPES = ("full_attention", "sliding_attention")
# These settings change the arithmetic. Each can be converted only if it has this value, or none.
_REQUIRED_VALUES: dict[str, Any] = {
    "quantization_config": None,
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
# This maps GGUF's keys to transformers'.
_GRANITE_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}
_MAX_NUMBER = 1e30
_MAX_INTEGER = 1 << 24
_MAX_LAYERS = 4096
_MAX_EXPERTS = 4096


@dataclass(frozen=True)
class HFMoEConfig:
    """Holds the sizes of a checkpoint's MoE layers."""

    n_expert: int
    n_expert_used: int  # by each token
    n_ff: int  # of a single expert


@dataclass(frozen=True)
class HFConfig:
    """Holds a checkpoint's hyperparameters, checked and with transformers' defaults filled in."""

    arch: str  # GGUF's name
    n_layer: int
    n_embd: int
    n_ff: int
    n_head: int
    n_head_kv: int
    head_dim: int
    vocab_size: int
    context_length: int
    sliding_window: int | None  # None unless a layer has it, and it is shorter than the context
    sliding_layers: list[bool]
    rms_norm_eps: float
    tied_embeddings: bool
    rope_base: float
    rope_linear_factor: float | None
    rope_factors: NDArray[np.float32] | None  # Llama 3's, of shape (head_dim / 2,)
    moe: HFMoEConfig | None
    multipliers: dict[str, float]  # Granite's, by GGUF's keys

    @property
    def rope_neox(self) -> bool:
        """Tells whether the GGUF's RoPE pairs row i of a head with row i + head_dim / 2.

        transformers always does. The other GGUF architectures pair neighbouring rows.
        """
        return self.arch.startswith("qwen")

    def metadata(self) -> dict[str, Any]:
        """Returns the GGUF metadata that describes the architecture."""
        values: dict[str, Any] = {
            "block_count": self.n_layer,
            "context_length": self.context_length,
            "embedding_length": self.n_embd,
            "feed_forward_length": self.n_ff,
            "attention.head_count": self.n_head,
            "attention.head_count_kv": self.n_head_kv,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.freq_base": self.rope_base,
            **self.multipliers,
        }
        if self.moe:
            values["expert_count"] = self.moe.n_expert
            values["expert_used_count"] = self.moe.n_expert_used
            if self.arch == "qwen3moe":
                values["expert_feed_forward_length"] = self.moe.n_ff
        if self.rope_linear_factor:
            values["rope.scaling.type"] = "linear"
            values["rope.scaling.factor"] = self.rope_linear_factor
        if not self.rope_neox:
            values["vocab_size"] = self.vocab_size
            values["rope.dimension_count"] = self.head_dim

        if self.sliding_window:
            values["attention.sliding_window"] = self.sliding_window
            if self.arch != "llama":  # There, every layer has the window.
                values["attention.sliding_window_pattern"] = self.sliding_layers

        prefixed = {f"{self.arch}.{key}": value for key, value in values.items()}
        return {"general.architecture": self.arch, **prefixed}


@dataclass(frozen=True)
class _ConfigFile:
    """Holds the values of a `config.json`, and checks each as it is read."""

    path: Path
    values: dict[str, Any]

    def integer(self, key: str, default: int | None = None, limit: int = _MAX_INTEGER) -> int:
        """Returns a positive integer. A missing key and a null both get the default."""
        value = self.number(key, default, limit)
        if not value.is_integer():
            raise self.error(key, "it must be a whole number")
        return int(value)

    def number(self, key: str, default: float | None = None, limit: float = _MAX_NUMBER) -> float:
        """Returns a positive number. A missing key and a null both get the default."""
        value = self.values.get(key)
        if value is None:
            value = default
        if not isinstance(value, int | float) or not 0 < value <= limit:
            raise self.error(key, f"it must be a positive number, at most {limit:,}")
        return float(value)

    def error(self, key: str, reason: str) -> NtxError:
        """Returns the error for a key whose value, or absence, cannot be converted."""
        if key in self.values:
            found = f"sets {key} to {self.values[key]!r:.200}"
        else:
            found = f"has no {key}"
        return NtxError(
            f"{self.path} {found}: {reason}. Use a GGUF of this model, or another model."
        )


def read_config(folder: Path) -> HFConfig:
    """Reads the `config.json` in a checkpoint's folder."""
    file = _read_config_file(folder / CONFIG)
    arch = _ARCHITECTURES[file.values["model_type"]]
    n_embd = file.integer("hidden_size")
    n_head = file.integer("num_attention_heads")
    head_dim = file.integer("head_dim", default=n_embd // n_head)
    context_length = file.integer("max_position_embeddings")
    if head_dim % 2:
        raise file.error("head_dim", "rope needs an even size")
    rope_type = _rope_type(file, arch)
    n_layer = file.integer("num_hidden_layers", limit=_MAX_LAYERS)
    if arch == "smollm3":
        _check_layers_without_rope(file, n_layer)
    sliding_layers = _sliding_layers(file, n_layer)

    return HFConfig(
        arch=arch,
        n_layer=n_layer,
        n_embd=n_embd,
        n_ff=file.integer("intermediate_size"),
        n_head=n_head,
        n_head_kv=file.integer("num_key_value_heads", default=n_head),
        head_dim=head_dim,
        vocab_size=file.integer("vocab_size"),
        context_length=context_length,
        sliding_window=_sliding_window(file, context_length) if any(sliding_layers) else None,
        sliding_layers=sliding_layers,
        rms_norm_eps=file.number("rms_norm_eps", default=_DEFAULT_RMS_NORM_EPS),
        tied_embeddings=bool(file.values.get("tie_word_embeddings")),
        rope_base=file.number("rope_theta"),
        rope_linear_factor=file.number("factor") if rope_type == "linear" else None,
        rope_factors=_llama3_rope_factors(file, head_dim) if rope_type == "llama3" else None,
        moe=_moe_config(file),
        multipliers=_multipliers(file, arch),
    )


def _read_config_file(path: Path) -> _ConfigFile:
    """Reads the file, fills in the defaults, and lifts the RoPE settings to the top level."""
    if not path.is_file():
        raise NtxError(
            f"{path} is missing. Conversion needs the model's configuration beside its weights."
        )
    raw_file = _ConfigFile(path, read_json(path))
    model_type = str(raw_file.values.get("model_type"))
    if model_type not in _ARCHITECTURES:
        raise raw_file.error("model_type", f"only {', '.join(_ARCHITECTURES)} can be converted")

    values: dict[str, Any] = {"rope_theta": _DEFAULT_ROPE_THETA}
    values |= _DEFAULTS[model_type]
    values |= raw_file.values
    values |= _rope_settings(raw_file)
    file = _ConfigFile(path, values)
    for key, required in _REQUIRED_VALUES.items():
        if values.get(key) not in (None, required):
            raise file.error(key, "conversion does not support that")
    return file


def _rope_settings(file: _ConfigFile) -> dict[str, Any]:
    """Returns the nested RoPE settings, which transformers 4 and 5 keep under different keys."""
    key = "rope_scaling" if file.values.get("rope_scaling") else "rope_parameters"
    rope = file.values.get(key) or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise file.error(key, "all layers must share one kind of rope")
    # Older files say `type` where newer ones say `rope_type`.
    return {"rope_type": rope.get("type", "default"), **rope}


def _rope_type(file: _ConfigFile, arch: str) -> str:
    supported = ["default", "linear"]
    if arch == "llama":
        supported.append("llama3")
    rope_type = file.values["rope_type"]
    if rope_type not in supported:
        raise file.error("rope_type", f"only {', '.join(supported)} can be converted")
    return str(rope_type)


def _check_layers_without_rope(file: _ConfigFile, n_layer: int) -> None:
    """Refuses a SmolLM3 whose layers without RoPE are not those that its GGUF implies."""
    key = "no_rope_layers"
    has_rope = file.values.get(key)  # Despite its name, a 1 there stands for a layer with RoPE.
    if has_rope is None:
        key = "no_rope_layer_interval"
        interval = file.integer(key, default=_SMOLLM3_NO_ROPE_INTERVAL)
        has_rope = [(layer + 1) % interval != 0 for layer in range(n_layer)]
    expected = [(layer + 1) % _SMOLLM3_NO_ROPE_INTERVAL != 0 for layer in range(n_layer)]
    if not isinstance(has_rope, list) or has_rope[:n_layer] != expected:
        raise file.error(key, "conversion needs exactly every fourth layer to have no rope")


def _llama3_rope_factors(file: _ConfigFile, head_dim: int) -> NDArray[np.float32]:
    return llama3_rope_factors(
        head_dim,
        base=file.number("rope_theta"),
        factor=file.number("factor"),
        low_freq_factor=file.number("low_freq_factor"),
        high_freq_factor=file.number("high_freq_factor"),
        original_context=file.integer("original_max_position_embeddings"),
    )


def _sliding_layers(file: _ConfigFile, n_layer: int) -> list[bool]:
    """Tells for each layer whether transformers gives it the sliding window, if there is one."""
    model_type = file.values["model_type"]
    is_mistral = model_type in ("mistral", "mixtral")
    is_optional = model_type.startswith(("qwen", "smollm3"))
    if not (is_mistral or (is_optional and file.values.get("use_sliding_window"))):
        return [False] * n_layer
    if model_type in _MOE_MODEL_TYPES:
        return [True] * n_layer

    layer_types = file.values.get("layer_types")
    if layer_types is not None:
        is_list = isinstance(layer_types, list) and len(layer_types) == n_layer
        if not (is_list and all(each in _LAYER_TYPES for each in layer_types)):
            raise file.error("layer_types", f"each layer must be {' or '.join(_LAYER_TYPES)}")
        if is_mistral and len(set(layer_types)) > 1:
            raise file.error("layer_types", "all layers of a Mistral must have the same window")
        return [each == "sliding_attention" for each in layer_types]
    if is_mistral:
        return [True] * n_layer
    if model_type == "smollm3":  # The layers without RoPE slide.
        return [(layer + 1) % _SMOLLM3_NO_ROPE_INTERVAL == 0 for layer in range(n_layer)]

    first_sliding = file.values.get("max_window_layers", _DEFAULT_MAX_WINDOW_LAYERS)
    if not isinstance(first_sliding, int):
        raise file.error("max_window_layers", "it must be a whole number")
    return [layer >= first_sliding for layer in range(n_layer)]


def _sliding_window(file: _ConfigFile, context_length: int) -> int | None:
    window = file.integer("sliding_window", default=context_length)
    return window if window < context_length else None


def _moe_config(file: _ConfigFile) -> HFMoEConfig | None:
    model_type = file.values["model_type"]
    if model_type not in _MOE_MODEL_TYPES:
        return None
    is_qwen = model_type == "qwen3_moe"
    if is_qwen and not file.values["norm_topk_prob"]:
        raise file.error("norm_topk_prob", "in a GGUF the weights of a token's experts add up to 1")

    n_expert_key = "num_experts" if "num_experts" in file.values else "num_local_experts"
    n_expert = file.integer(n_expert_key, limit=_MAX_EXPERTS)
    n_ff = file.integer("moe_intermediate_size" if is_qwen else "intermediate_size")
    n_expert_used = file.integer("num_experts_per_tok", limit=n_expert)
    return HFMoEConfig(n_expert=n_expert, n_expert_used=n_expert_used, n_ff=n_ff)


def _multipliers(file: _ConfigFile, arch: str) -> dict[str, float]:
    if not arch.startswith("granite"):
        return {}
    return {
        gguf_key: file.number(hf_key, default=1)
        for gguf_key, hf_key in _GRANITE_MULTIPLIERS.items()
    }

"""A transformers model with a GGUF's weights. It undoes what llama.cpp's converter does."""

import re

import numpy as np
import torch
import transformers
from gguf import GGUFReader
from gguf.quants import dequantize

from tools.synthetic.families import DeepSeek2, Glm4Moe, GptOss, Qwen35

_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"attn_{part}_a_norm": f"self_attn.{part}_a_layernorm" for part in ("q", "kv")},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_WHOLE_NAMES = {
    "attn_sinks.weight": "self_attn.sinks",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    "gate_up.weight": "mlp.experts.gate_up_proj",
    "gate_up.bias": "mlp.experts.gate_up_proj_bias",
}


def read_layers(path):
    """Floats by layer and name. What is outside the layers is under None."""
    layers = {}
    for tensor in GGUFReader(path).tensors:
        number, name = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*)", tensor.name).groups()
        layers.setdefault(number and int(number), {})[name] = np.array(
            dequantize(tensor.data, tensor.tensor_type)
        )
    return layers


def twin(path, shape, **rope):
    layers = read_layers(path)
    state = translate(layers[None], shape)
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    for number in range(shape.layers):
        state |= {
            f"model.layers.{number}.{name}": value
            for name, value in translate(layers[number], shape).items()
        }
    model = transformers.AutoModelForCausalLM.from_config(
        config(shape, rope), attn_implementation="eager"
    )
    return filled(model, state)


def filled(module, state):
    shapes = {name: value.shape for name, value in module.state_dict().items()}
    module.load_state_dict(
        {name: torch.tensor(value).reshape(shapes[name]) for name, value in state.items()}
    )
    return module.eval().requires_grad_(False)


def translate(tensors, shape):
    tensors = {name: values for name, values in tensors.items() if not name.startswith("nextn.")}
    for kind in ("weight", "bias"):
        if (gate := tensors.pop(f"ffn_gate_exps.{kind}", None)) is not None:
            pair = gate, tensors.pop(f"ffn_up_exps.{kind}")
            both = np.stack(pair, axis=2 if isinstance(shape, GptOss) else 1)
            tensors[f"gate_up.{kind}"] = both.reshape(len(gate), -1, *gate.shape[2:])
    if "attn_k_b.weight" in tensors:
        halves = tensors.pop("attn_k_b.weight").swapaxes(1, 2), tensors.pop("attn_v_b.weight")
        tensors["attn_kv_b.weight"] = np.concatenate(halves, axis=1)
    if isinstance(shape, GptOss):
        tensors |= {
            name: values.swapaxes(1, 2) for name, values in tensors.items() if values.ndim == 3
        }
    if isinstance(shape, Qwen35):
        tensors = {name: qwen_values(name, values, shape) for name, values in tensors.items()}
    return {_name(name, shape): values for name, values in tensors.items()}


def qwen_values(name, values, shape):
    if name.endswith("norm.weight"):
        return values if name == "ssm_norm.weight" else values - 1
    if not name.startswith(("ssm_", "attn_qkv", "attn_gate")):
        return values
    axis = int(name == "ssm_out.weight")
    keys = (
        2 * shape.key_heads * shape.state_size if name.startswith(("attn_qkv", "ssm_conv1d")) else 0
    )
    by_key_head = np.arange(keys, values.shape[axis]).reshape(
        shape.value_heads // shape.key_heads, shape.key_heads, -1
    )
    values = values.take([*range(keys), *by_key_head.swapaxes(0, 1).ravel()], axis)
    return np.log(-values) if name == "ssm_a" else values


def _name(name, shape):
    stem, _, kind = name.rpartition(".")
    name = _WHOLE_NAMES.get(name) or f"{_NAMES[stem]}.{kind}"
    if isinstance(shape, GptOss):
        return name.replace("mlp.gate.", "mlp.router.")
    return name.replace("shared_experts", "shared_expert") if isinstance(shape, Qwen35) else name


def config(shape, rope):
    model_type, settings = {Qwen35: _qwen, GptOss: _gpt_oss, Glm4Moe: _glm, DeepSeek2: _deepseek}[
        _family(shape)
    ](shape)
    settings["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": shape.rope_base,
        **rope,
    } | settings["rope_parameters"]
    common = {
        "vocab_size": shape.vocab,
        "hidden_size": shape.n_embd,
        "intermediate_size": shape.n_ff,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "num_experts_per_tok": shape.experts_used,
        "max_position_embeddings": shape.context,
        "rms_norm_eps": 1e-5,
    }
    return transformers.AutoConfig.for_model(model_type, **common | settings)


def _family(shape):
    return next(
        family for family in (Qwen35, GptOss, Glm4Moe, DeepSeek2) if isinstance(shape, family)
    )


def _yarn(shape):
    return {
        "rope_type": "yarn",
        "factor": shape.yarn[0],
        "original_max_position_embeddings": shape.yarn[1],
    }


def _qwen(shape):
    full = [(number + 1) % shape.interval == 0 for number in range(shape.layers)]
    sections = shape.metadata()[f"{shape.arch}.rope.dimension_sections"][:3]
    return "qwen3_5_moe_text" if shape.experts else "qwen3_5_text", {
        "head_dim": shape.head_dim,
        "layer_types": ["full_attention" if each else "linear_attention" for each in full],
        "linear_conv_kernel_dim": shape.taps,
        "linear_key_head_dim": shape.state_size,
        "linear_value_head_dim": shape.state_size,
        "linear_num_key_heads": shape.key_heads,
        "linear_num_value_heads": shape.value_heads,
        "num_experts": shape.experts,
        "moe_intermediate_size": shape.n_ff,
        "shared_expert_intermediate_size": shape.shared,
        "rope_parameters": {
            "partial_rotary_factor": shape.rope_size / shape.head_dim,
            "mrope_section": sections,
        },
    }


def _gpt_oss(shape):
    sizes = {
        "head_dim": shape.head_dim,
        "num_local_experts": shape.experts,
        "sliding_window": shape.window,
    }
    return "gpt_oss", sizes | {
        "rope_parameters": _yarn(shape) | {"truncate": True}
    }  # as llama.cpp does


def _scored(shape):
    return {
        "intermediate_size": shape.dense_ffn,
        "moe_intermediate_size": shape.n_ff,
        "n_routed_experts": shape.experts,
        "n_shared_experts": shape.shared_experts,
        "n_group": shape.groups[0],
        "topk_group": shape.groups[1],
        "first_k_dense_replace": shape.dense_layers,
        "routed_scaling_factor": shape.weights_scale,
        "norm_topk_prob": shape.normalise,
    }


def _glm(shape):
    attention = {
        "head_dim": shape.head_dim,
        "attention_bias": True,
        "use_qk_norm": shape.head_norms,
    }
    return "glm4_moe", _scored(shape) | attention | {
        "rope_parameters": {"partial_rotary_factor": 0.5}
    }


def _deepseek(shape):
    return "deepseek_v3", _scored(shape) | {
        "num_key_value_heads": shape.heads,
        "q_lora_rank": shape.q_rank or None,
        "kv_lora_rank": shape.latent,
        "qk_rope_head_dim": shape.rope_size,
        "qk_nope_head_dim": shape.head_dim - shape.rope_size,
        "v_head_dim": shape.value_size,
        "rope_parameters": _yarn(shape) | {"mscale": shape.mscale, "mscale_all_dim": shape.mscale},
    }

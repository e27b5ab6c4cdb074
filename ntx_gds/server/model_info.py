"""This module describes the served model, for /v1/models and /props."""

from dataclasses import asdict

from ntx_gds.protocol.defaults import RequestDefaults
from ntx_gds.protocol.request import Json
from ntx_gds.protocol.served_model import ServedModel
from ntx_gds.protocol.validation.sampling_fields import NOT_SET
from ntx_gds.sampling.sampler_config import SamplerConfig


def describe_model(model: ServedModel, created: int) -> Json:
    """Returns the model's entry in /v1/models. Clients know its context by several names."""
    limit = model.limit
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "ntx-gds",
        "context_length": limit.context,  # Clients of OpenRouter read this.
        "max_model_len": limit.context,  # Clients of vLLM read this.
        "meta": {"n_ctx": limit.context, "n_ctx_train": limit.trained},  # As llama-server has.
        "context_source": limit.source,
    }


def describe_server(model: ServedModel, max_seqs: int, defaults: RequestDefaults) -> Json:
    """Returns /props, in llama-server's shape. A file's folder is none of a client's business."""
    vocabulary = model.tokenizer.vocabulary
    token_texts = {role: vocabulary.texts[token] for role, token in vocabulary.roles.items()}
    params = asdict(SamplerConfig(**defaults.sampling))
    params["seed"] = defaults.sampling.get("seed", NOT_SET)
    params["n_predict"] = params["max_tokens"] = defaults.max_tokens or NOT_SET
    return {
        "default_generation_settings": {"n_ctx": model.limit.context, "params": params},
        "total_slots": max_seqs,
        "model_alias": model.name,
        "model_path": model.name,
        "modalities": {"vision": False, "audio": False},
        "chat_template": model.template_source,
        "bos_token": token_texts.get("bos", ""),
        "eos_token": token_texts.get("eos", ""),
        "build_info": "ntx-gds",
        "is_sleeping": False,
    }

"""Describes a small random model, in which every parameter has a value that matters."""

import copy
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests.support.tiny import VOCAB

_VECTOR_STD = 0.3


@dataclass(frozen=True)
class Recipe:
    """Says how to make a model with transformers, and how to convert it.

    Attributes:
        model_class: The name of its class in transformers.
        config: The keywords of its configuration. No two sizes should be alike.
        steady: Changes to `config` that leave no discrete choice for rounding to flip.
        adjust: Changes the random model in place, where a parameter needs other values.
        edit_checkpoint: Changes the saved folder, where the makers' layout is not transformers'.
        flags: Options for the converter.
        in_build_9222: Whether that build of llama.cpp computes what transformers does.
        has_mtp: Whether the file has a multi-token prediction layer.
        is_variant: It differs little from another model, so only its logits are tested.
    """

    model_class: str
    config: dict
    steady: dict = field(default_factory=dict)
    adjust: Callable | None = None
    edit_checkpoint: Callable | None = None
    flags: tuple = ()
    in_build_9222: bool = True
    has_mtp: bool = False
    is_variant: bool = False

    def build(self):
        """Returns the transformers model. Each call gives the same weights."""
        import torch
        import transformers

        model_class = getattr(transformers, self.model_class)
        defaults = {"vocab_size": VOCAB, "attn_implementation": "eager"}
        config = model_class.config_class(**defaults | copy.deepcopy(self.config))
        torch.manual_seed(0)
        model = model_class(config).eval().requires_grad_(False)
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(torch.from_numpy(_random_values(name, tensor.numpy())))
        if self.adjust:
            self.adjust(model)
        return model

    def save(self, folder):
        self.build().save_pretrained(folder)
        if self.edit_checkpoint:
            self.edit_checkpoint(folder)


def _random_values(name, initial):
    """Scatters a vector around its initial values. A matrix keeps the size of its input."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    noise = rng.standard_normal(initial.shape)
    if initial.ndim <= 1:
        return initial + _VECTOR_STD * noise
    if "embed_tokens" in name:
        return noise * _VECTOR_STD
    return noise / np.sqrt(initial.shape[-1])

"""Each module here describes one family of models. GGUF's `general.architecture` selects it."""

from collections.abc import Callable

from ntx_gds.models.architectures import (
    deepseek2,
    deepseek4,
    deepseek32,
    gemma3,
    gemma4,
    glm4moe,
    glm5_next,
    gpt_oss,
    granite,
    llama,
    minimax_m2,
    qwen,
    qwen4exp,
    qwen35,
    smollm3,
)
from ntx_gds.models.metadata import Metadata
from ntx_gds.models.spec import ModelSpec
from ntx_gds.models.tensor_map import TensorMap

ARCHITECTURES: dict[str, Callable[[Metadata, TensorMap], ModelSpec]] = {
    "llama": llama.build,
    "mistral3": llama.build,
    "smollm3": smollm3.build,
    "qwen2": qwen.build,
    "qwen3": qwen.build,
    "qwen3moe": qwen.build,
    "qwen3vl": qwen.build,
    "qwen3vlmoe": qwen.build,
    "qwen3next": qwen35.build,
    "qwen35": qwen35.build,
    "qwen35moe": qwen35.build,
    "qwen4exp": qwen4exp.build,
    "granite": granite.build,
    "granitemoe": granite.build,
    "gemma3": gemma3.build,
    "gemma4": gemma4.build,
    "gpt-oss": gpt_oss.build,
    "minimax-m2": minimax_m2.build,
    "glm4moe": glm4moe.build,
    "glm5-next": glm5_next.build,
    "glm5next": glm5_next.build,  # the name in the first published files
    "deepseek2": deepseek2.build,
    "deepseek32": deepseek32.build,
    "glm-dsa": deepseek32.build,
    "deepseek4": deepseek4.build,
}

# A file of one of these architectures is refused if it has experts.
DENSE_ONLY = frozenset({"smollm3", "gemma3", "qwen2", "qwen3", "qwen3vl", "qwen35", "granite"})

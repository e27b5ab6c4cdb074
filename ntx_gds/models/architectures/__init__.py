"""A file for each family of models, by `general.architecture`."""

from collections.abc import Callable

from ntx_gds.models.architectures import deepseek2, glm4moe, gpt_oss, granite, llama, qwen, qwen35
from ntx_gds.models.metadata import Keys
from ntx_gds.models.spec import Diagram
from ntx_gds.models.tensor_map import Inventory

ARCHITECTURES: dict[str, Callable[[Keys, Inventory], Diagram]] = {
    "llama": llama.draw,
    "qwen2": qwen.draw,
    "qwen3": qwen.draw,
    "qwen3moe": qwen.draw,
    "qwen35": qwen35.draw,
    "qwen35moe": qwen35.draw,
    "granite": granite.draw,
    "granitemoe": granite.draw,
    "gpt-oss": gpt_oss.draw,
    "glm4moe": glm4moe.draw,
    "deepseek2": deepseek2.draw,
}
DENSE_ONLY = frozenset({"qwen2", "qwen3", "qwen35", "granite"})

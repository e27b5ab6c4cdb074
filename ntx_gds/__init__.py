"""Run GGUF language models larger than VRAM and RAM on one NVIDIA GPU.

The names in `__all__` are the public API. Every submodule is internal.
"""

from typing import TYPE_CHECKING

from ntx_gds.errors import NtxError

if TYPE_CHECKING:
    from ntx_gds.llm import LLM, Completion, SamplingParams

__all__ = ["LLM", "Completion", "NtxError", "SamplingParams"]


def __getattr__(name: str) -> object:
    """Imports the API on first use, so that commands which run no model start quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ntx_gds import llm

    return getattr(llm, name)

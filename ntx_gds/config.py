"""These settings choose a model, its memory and its device. Every command and `LLM` share them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from ntx_gds.backend.ops.core import KVType
from ntx_gds.backend.select import BackendChoice
from ntx_gds.errors import NtxError
from ntx_gds.io.reader import IOChoice
from ntx_gds.speculative.config import MAX_NODES

MAX_CONTEXT = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the command-line option of the same name. Making one checks their ranges."""

    model: str
    context: int = 4096
    vram: str | None = None
    ram: str | None = None
    device: int | None = None
    backend: BackendChoice = "auto"
    io: IOChoice = "auto"
    kv_type: KVType = "f16"
    skip_layers: float | None = None
    draft: str = "none"
    tree_nodes: int | None = None
    mirrors: Sequence[Path] | None = None

    def __post_init__(self) -> None:
        _check_choice("backend", self.backend, get_args(BackendChoice))
        _check_choice("io", self.io, get_args(IOChoice))
        _check_choice("kv_type", self.kv_type, get_args(KVType))
        if not 1 <= self.context <= MAX_CONTEXT:
            raise NtxError(
                f"A context of {self.context} is out of range. Use 1 to {MAX_CONTEXT} tokens."
            )
        if self.tree_nodes is not None:
            _check_tree_nodes(self.tree_nodes, self.draft)
        if self.skip_layers is not None and not 0 <= self.skip_layers <= 1:
            raise NtxError(
                f"--skip-layers {self.skip_layers} is not a cosine similarity. "
                "Use 0 to 1, such as 0.98."
            )


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise NtxError(f"{name} cannot be {value!r}. Use one of {', '.join(choices)}.")


def _check_tree_nodes(tree_nodes: int, draft: str) -> None:
    if not 0 <= tree_nodes <= MAX_NODES:
        raise NtxError(f"--tree-nodes {tree_nodes} is out of range. Use 1 to {MAX_NODES}.")
    if tree_nodes > 1 and draft == "none":
        raise NtxError(
            "--tree-nodes sizes a draft's tree, but there is no draft. Name one with --draft."
        )

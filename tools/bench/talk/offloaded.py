"""Describes the matrices of a model that are offloaded to RAM."""

from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ntx_gds.modelfile.gguf_file import open_gguf


class Offloaded(NamedTuple):
    """Describes a MoE's experts, or all the matrices of a dense model's layers."""

    has_experts: bool
    nbytes_by_type: dict[str, int]  # The keys are names, such as Q4_K.


def read_offloaded(model: Path) -> Offloaded:
    with closing(open_gguf(model)) as file:
        matrices = {
            name: tensor
            for name, tensor in file.tensors.items()
            if name.startswith("blk.") and name.endswith(".weight") and len(tensor.shape) > 1
        }
    experts = [tensor for name, tensor in matrices.items() if "_exps." in name]
    nbytes_by_type: Counter[str] = Counter()
    for tensor in experts or matrices.values():
        nbytes_by_type[tensor.type.name] += tensor.nbytes
    return Offloaded(bool(experts), dict(nbytes_by_type))

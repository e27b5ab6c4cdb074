"""Matches a file's tensors against what an architecture expects. None may be missing, misshapen or left over."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ntx_gds.backend.ops.core import WEIGHT_TYPES, Linear
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile, TensorInfo
from ntx_gds.models.metadata import damaged
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.units import Unit

Tensors = dict[str, TensorInfo]
_MATRIX_TYPES = sorted(kind.name for kind in WEIGHT_TYPES)


def linear(tensors: dict[str, Tensor], name: str) -> Linear:
    return Linear(
        tensors[f"{name}.weight"], tensors.get(f"{name}.bias"), tensors.get(f"{name}.scale")
    )


@dataclass(frozen=True)
class TensorMap:
    """Names are taken and returned without the prefix: `attn_q.weight` for `blk.7.attn_q.weight`."""

    file: GGUFFile
    unclaimed: Tensors  # shared by all layers
    prefix: str = ""
    scaled: Collection[
        str
    ] = ()  # linear layers that the architecture scales, so the file may add no scale or bias

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.file.tensors

    def layer(self, number: int) -> "TensorMap":
        return replace(self, prefix=f"blk.{number}.")

    def floats(self, name: str, *shape: int, optional: bool = False) -> Tensors:
        return {} if optional and name not in self else self._claim(name, shape, ["F32"])

    def matrix(self, name: str, *shape: int) -> Tensors:
        return self._claim(name, shape, _MATRIX_TYPES)

    def linear(self, name: str, rows: int, columns: int) -> Tensors:
        weight = self.matrix(f"{name}.weight", rows, columns)
        if name in self.scaled:
            return weight
        # NVFP4 files also say how to quantise the input. We keep it in 16 bits, so there is nothing to scale.
        self.floats(f"{name}.input_scale", 1, optional=True)
        return (
            weight
            | self.floats(f"{name}.bias", rows, optional=True)
            | self.floats(f"{name}.scale", 1, optional=True)
        )

    def unit(self, name: str, tensors: Tensors) -> Unit:
        return Unit(self.prefix + name, tensors, self.file.shards)

    def stack(self, tensors: Tensors) -> ExpertStack:
        return ExpertStack(f"{self.prefix}experts", tensors, self.file.shards)

    def pass_over(self) -> None:
        """What is left under the prefix is never read."""
        for name in [name for name in self.unclaimed if name.startswith(self.prefix)]:
            del self.unclaimed[name]

    def check_all_claimed(self, architecture: str) -> None:
        if self.unclaimed:
            name, more = next(iter(self.unclaimed)), len(self.unclaimed) - 1
            raise NtxError(
                f"{self.file.path} has a tensor that the {architecture} architecture does not know: {name}"
                f"{f' (and {more} more)' if more else ''}. Running without it would give wrong text; use another file."
            )

    def _claim(self, name: str, shape: tuple[int, ...], allowed: list[str]) -> Tensors:
        if (info := self.file.tensors.get(self.prefix + name)) is None:
            raise damaged(self.file, f"the tensor {self.prefix}{name} is missing")
        self.unclaimed.pop(info.name, None)
        if _significant(info.shape) != _significant(shape):
            raise damaged(
                self.file,
                f"{info.name} has the shape {info.shape}, but the metadata implies {shape}",
            )
        if info.type.name not in allowed:
            raise NtxError(
                f"{info.path}: {info.name} has the type {info.type.name}. Supported: {', '.join(allowed)}."
            )
        return {name: replace(info, shape=shape)}


def _significant(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama-quantize drops leading axes of size 1, which its converter writes."""
    return _significant(shape[1:]) if shape[:1] == (1,) else shape

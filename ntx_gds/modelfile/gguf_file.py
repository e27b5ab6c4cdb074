"""Reads GGUF headers, of one file or of every shard of a split model. Tensor data stays on disk."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.header import Header, TensorInfo
from ntx_gds.modelfile.header_reader import damaged
from ntx_gds.modelfile.shards import read_shards

__all__ = ["GGUFFile", "TensorInfo", "open_gguf"]


@dataclass(frozen=True)
class GGUFFile:
    """The accessors refuse a value of the wrong type, and a missing key unless they are given a default."""

    path: Path  # the first shard
    shards: dict[Path, int]  # every file, with its size
    metadata: dict[
        str, Any
    ]  # Python scalars; an array of numbers is an ndarray, one of strings a list
    tensors: dict[str, TensorInfo]

    def identity(self) -> str:
        """A key for caches, which changes if a shard is moved or written to."""
        shards = [
            (str(shard.resolve()), size, shard.stat().st_mtime_ns)
            for shard, size in self.shards.items()
        ]
        return hashlib.sha256(repr(shards).encode()).hexdigest()[:32]

    def integer(self, key: str, default: int | None = None) -> int:
        return int(self._get(key, default, (int,), "an integer"))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, (float, int), "a number"))

    def string(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, (str,), "a string"))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self._get(key, default, (bool,), "true or false"))

    def strings(self, key: str, default: list[str] | None = None) -> list[str]:
        value = self._get(key, default, (list,), "a list of strings")
        if value and not isinstance(value[0], str):
            raise self._wrong_type(key, "a list of strings")
        return cast(list[str], value)

    def numbers(self, key: str, default: np.ndarray | None = None) -> np.ndarray:
        return np.asarray(self._get(key, default, (np.ndarray,), "a list of numbers"))

    def _get(self, key: str, default: Any, types: tuple[type, ...], wanted: str) -> Any:
        if key not in self.metadata:
            if default is None:
                raise NtxError(
                    f"{self.path} lacks the key {key}. Convert the model again, or get another build of it."
                )
            return default
        if type(self.metadata[key]) not in types:
            raise self._wrong_type(key, wanted)
        return self.metadata[key]

    def _wrong_type(self, key: str, wanted: str) -> NtxError:
        value = self.metadata[key]
        found = (
            f"a list of {len(value):,} values"
            if isinstance(value, list | np.ndarray)
            else f"{value!r:.60}"
        )
        return NtxError(
            f"{self.path}: {key} should be {wanted}, but is {found}. "
            "Convert the model again, or get another build of it."
        )


def open_gguf(path: Path) -> GGUFFile:
    """Opens a file, any shard of a split model, or a folder that holds one model."""
    headers = read_shards(path)
    sizes = {header.path: header.size for header in headers}
    return GGUFFile(headers[0].path, sizes, headers[0].metadata, _tensors_by_name(headers))


def _tensors_by_name(headers: list[Header]) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    for header in headers:
        for tensor in header.tensors:
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                where = "twice" if first.path == tensor.path else f"in {first.path.name} too"
                raise damaged(tensor.path, f"tensor {tensor.name} appears {where}")
    return tensors

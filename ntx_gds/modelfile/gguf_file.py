"""Opens a GGUF model, whole or in shards. Only the headers are read; tensor data stays on disk."""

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

_REMEDY = "Convert the model again, or get another build of it."


@dataclass(frozen=True)
class GGUFFile:
    """Holds a model's metadata, and says where its tensors are.

    The typed accessors raise `NtxError` for a value of the wrong type, and for a missing key
    unless they are given a default.
    """

    path: Path  # the first shard
    shards: dict[Path, int]  # every file, with its size in bytes
    # Scalars are Python's. An array of numbers is an ndarray, and an array of strings is a list.
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    def identity(self) -> str:
        """Returns a key for caches, which changes if a shard is moved or written to."""
        shard_states = [
            (str(shard.resolve()), size, shard.stat().st_mtime_ns)
            for shard, size in self.shards.items()
        ]
        return hashlib.sha256(repr(shard_states).encode()).hexdigest()[:32]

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
        if value and not isinstance(value[0], str):  # An array of arrays is a list too.
            raise self._wrong_type(key, "a list of strings")
        return cast(list[str], value)

    def numbers(self, key: str, default: np.ndarray | None = None) -> np.ndarray:
        return np.asarray(self._get(key, default, (np.ndarray,), "a list of numbers"))

    def _get(self, key: str, default: Any, types: tuple[type, ...], expected: str) -> Any:
        if key not in self.metadata:
            if default is None:
                raise NtxError(f"{self.path} lacks the key {key}. {_REMEDY}")
            return default
        value = self.metadata[key]
        if type(value) not in types:  # `isinstance` would take a bool for an integer.
            raise self._wrong_type(key, expected)
        return value

    def _wrong_type(self, key: str, expected: str) -> NtxError:
        value = self.metadata[key]
        if isinstance(value, list | np.ndarray):
            found = f"a list of {len(value):,} values"
        else:
            found = f"{value!r:.60}"
        return NtxError(f"{self.path}: {key} should be {expected}, but is {found}. {_REMEDY}")


def open_gguf(path: Path) -> GGUFFile:
    """Opens a file, any shard of a split model, or a folder that holds one model."""
    headers = read_shards(path)
    return GGUFFile(
        path=headers[0].path,
        shards={header.path: header.file_size for header in headers},
        metadata=headers[0].metadata,
        tensors=_tensors_by_name(headers),
    )


def _tensors_by_name(headers: list[Header]) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    for header in headers:
        for tensor in header.tensors:
            if tensor.name in tensors:
                first_path = tensors[tensor.name].path
                where = "twice" if first_path == tensor.path else f"in {first_path.name} too"
                raise damaged(tensor.path, f"tensor {tensor.name} appears {where}")
            tensors[tensor.name] = tensor
    return tensors

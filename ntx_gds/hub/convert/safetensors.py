"""Reads safetensors files, a few rows at a time."""

import json
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ntx_gds.errors import NtxError
from ntx_gds.hub.convert.hf_files import damaged

_STORAGE: dict[str, np.dtype[np.generic]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, rows: range) -> NDArray[np.float32]:
        storage, columns = _STORAGE[self.dtype], prod(self.shape[1:])
        start = self.offset + rows.start * columns * storage.itemsize
        values = np.fromfile(self.path, storage, count=len(rows) * columns, offset=start)
        if values.size != len(rows) * columns:
            raise damaged(self.path, "it shrank while it was being read")
        if self.dtype == "BF16":  # the upper half of a float32
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(len(rows), *self.shape[1:])


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    if not path.is_file():
        raise NtxError(
            f"{path} is missing. Download the whole model, with its weights as safetensors."
        )
    size = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(size - 8, _MAX_HEADER_BYTES):
            raise damaged(
                path, "it has no safetensors header, and may be an LFS pointer or an error page"
            )
        try:
            entries = json.loads(file.read(header_bytes)).items()
        except (ValueError, AttributeError, RecursionError):
            raise damaged(path, "its header is not a JSON object") from None
    start = 8 + header_bytes
    return {
        name: _tensor(path, name, entry, start, size)
        for name, entry in entries
        if name != "__metadata__"
    }


def _tensor(path: Path, name: str, entry: object, data_start: int, file_size: int) -> StoredTensor:
    match entry:
        case {
            "dtype": str(dtype),
            "shape": list(shape),
            "data_offsets": [int(first), int(end)],
        } if all(isinstance(size, int) and size >= 0 for size in (*shape, first)):
            if dtype not in _STORAGE:
                raise NtxError(
                    f"{path} stores {name} as {dtype}. Only F32, F16 and BF16 weights can be converted."
                )
            if data_start + end > file_size:
                raise damaged(
                    path, f"it has {file_size:,} bytes, but {name} ends at {data_start + end:,}"
                )
            if end - first == prod(shape) * _STORAGE[dtype].itemsize:
                return StoredTensor(path, data_start + first, dtype, tuple(shape))
    raise damaged(path, f"the entry for {name} is inconsistent")

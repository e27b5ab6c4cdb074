"""Writes a GGUF header and says where each tensor belongs, so that the data can follow in pieces."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
    GGUFWriter,
)

from ntx_gds.sizes import round_up


@dataclass(frozen=True)
class TensorSpec:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # NumPy's order

    @property
    def nbytes(self) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[self.type]
        return prod(self.shape) // block_values * block_bytes


def write_header(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[TensorSpec],
    alignment: int = GGUF_DEFAULT_ALIGNMENT,
) -> list[int]:
    """Creates the file at its full size, with zeros for data, and returns each tensor's offset in it.

    A Python int is stored as uint32, or as int32 in a list; a NumPy scalar keeps its type.
    """
    writer = GGUFWriter(path, arch="")  # an empty name adds no key, as later shards need
    writer.data_alignment = alignment
    for key, value in metadata.items():
        _add(writer, key, value)
    for tensor in tensors:
        writer.add_tensor_info(
            tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, raw_dtype=tensor.type
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    offsets = [round_up(path.stat().st_size, alignment)]
    for tensor in tensors:
        offsets.append(offsets[-1] + round_up(tensor.nbytes, alignment))
    os.truncate(path, offsets.pop())
    return offsets


def _add(writer: GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, np.number):
        writer.add_key_value(key, value.item(), GGUFValueType[value.dtype.name.upper()])
    elif type(value) is int and value >= 0:
        writer.add_key_value(
            key, value, GGUFValueType.UINT32 if value < 1 << 32 else GGUFValueType.UINT64
        )
    else:
        writer.add_key_value(key, value, GGUFValueType.get_type(value))

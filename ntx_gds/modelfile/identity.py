"""Tells models apart by their content, without reading all their weights.

Job records store the result, so it must never change.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ntx_gds.modelfile.header import TensorInfo
from ntx_gds.modelfile.open_file import OpenFile, OpenFiles, Span

_SAMPLE_BYTES = 16 << 10
_LAYOUT_KEY_PREFIXES = ("split.", "general.alignment")


def sample_spans(offset: int, nbytes: int) -> list[Span]:
    """Returns the start, the middle and the end of a tensor's data."""
    sample_bytes = min(_SAMPLE_BYTES, nbytes)
    last_start = nbytes - sample_bytes
    return [Span(offset + start, sample_bytes) for start in (0, last_start // 2, last_start)]


def content_identity(
    metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo], shards: OpenFiles
) -> str:
    """Hashes the metadata, and the samples of each tensor. Splitting a model keeps the result."""
    model_metadata = {}
    for key, value in metadata.items():
        if not key.startswith(_LAYOUT_KEY_PREFIXES):
            model_metadata[key] = value
    metadata_json = json.dumps(model_metadata, sort_keys=True, default=lambda array: array.tolist())

    digest = hashlib.sha256(metadata_json.encode())
    for name, tensor in sorted(tensors.items()):
        tensor_json = json.dumps([name, int(tensor.type), tensor.shape])
        digest.update(tensor_json.encode())
        for span in sample_spans(tensor.offset, tensor.nbytes):
            digest.update(shards[tensor.path].read(span))
    return digest.hexdigest()


def version_1_key(shards: Iterable[OpenFile]) -> str:
    """Returns the key under which version 1 of each cache stored a model's entries.

    It covers only paths, sizes and modification times, which another model can have too.
    """
    states = [
        (os.path.realpath(shard.path), shard.size, shard.status.st_mtime_ns) for shard in shards
    ]
    return hashlib.sha256(repr(states).encode()).hexdigest()[:32]

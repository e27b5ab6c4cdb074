"""Tells models apart without reading all their weights. Job records store the result, so it must never change."""

import hashlib
import json
import os

from ntx_gds.modelfile.gguf_file import GGUFFile, TensorInfo

_SAMPLE_BYTES = 16 << 10


def fingerprint(file: GGUFFile) -> str:
    """Of the metadata, and of each tensor's start, middle and end. Renaming or splitting a model keeps it."""
    keys = {
        key: value
        for key, value in file.metadata.items()
        if not key.startswith(("split.", "general.alignment"))
    }
    digest = hashlib.sha256(
        json.dumps(keys, sort_keys=True, default=lambda array: array.tolist()).encode()
    )
    for name, tensor in sorted(file.tensors.items()):
        digest.update(json.dumps([name, int(tensor.type), tensor.shape]).encode())
        digest.update(_samples(tensor))
    return digest.hexdigest()


def _samples(tensor: TensorInfo) -> bytes:
    size = min(_SAMPLE_BYTES, tensor.nbytes)
    last = tensor.nbytes - size
    with tensor.path.open("rb", buffering=0) as file:
        return b"".join(
            os.pread(file.fileno(), size, tensor.offset + start) for start in (0, last // 2, last)
        )

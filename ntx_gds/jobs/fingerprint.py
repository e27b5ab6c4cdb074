"""A fingerprint tells models apart without reading all their weights.

Job records store the result, so it must never change.
"""

import hashlib
import json
import os

from ntx_gds.modelfile.gguf_file import GGUFFile, TensorInfo

_SAMPLE_BYTES = 16 << 10
_LAYOUT_KEY_PREFIXES = ("split.", "general.alignment")


def fingerprint(file: GGUFFile) -> str:
    """Hashes the metadata, and the start, middle and end of each tensor.

    Renaming or splitting a model keeps its fingerprint.
    """
    metadata = {}
    for key, value in file.metadata.items():
        if not key.startswith(_LAYOUT_KEY_PREFIXES):
            metadata[key] = value
    metadata_json = json.dumps(metadata, sort_keys=True, default=lambda array: array.tolist())

    digest = hashlib.sha256(metadata_json.encode())
    for name, tensor in sorted(file.tensors.items()):
        tensor_json = json.dumps([name, int(tensor.type), tensor.shape])
        digest.update(tensor_json.encode())
        digest.update(_read_samples(tensor))
    return digest.hexdigest()


def _read_samples(tensor: TensorInfo) -> bytes:
    sample_bytes = min(_SAMPLE_BYTES, tensor.nbytes)
    last_start = tensor.nbytes - sample_bytes
    samples = []
    with tensor.path.open("rb", buffering=0) as file:
        for start in (0, last_start // 2, last_start):
            samples.append(os.pread(file.fileno(), sample_bytes, tensor.offset + start))
    return b"".join(samples)

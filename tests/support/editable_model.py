"""Reads a small GGUF into memory, so that a test can store the same weights in another layout."""

from contextlib import closing
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.modelfile.gguf_write import TensorSpec, write_header


class _Tensor(NamedTuple):
    type: Type
    shape: tuple
    data: bytes


def _editable(value):
    """Makes a list of an array, unless a list of its integers would be stored in too few bits."""
    if isinstance(value, np.ndarray) and value.dtype.itemsize < 8:
        return value.tolist()
    return value


class EditableModel:
    """Holds a file's `metadata` and `tensors`. A layer's tensors are named without `blk.N.`."""

    def __init__(self, path):
        with closing(open_gguf(path)) as file:
            self.metadata = {key: _editable(value) for key, value in file.metadata.items()}
            self.tensors = {
                name: _Tensor(info.type, info.shape, file.read_tensor(name))
                for name, info in file.tensors.items()
            }

    def layers_with(self, name):
        """Returns the prefixes of the layers that have this tensor."""
        return [full.removesuffix(name) for full in self.tensors if full.split(".", 2)[-1] == name]

    def add_floats(self, name, values):
        values = np.asarray(values, np.float32)
        self.tensors[name] = _Tensor(Type.F32, values.shape, values.tobytes())

    def rename_tensors(self, old, new):
        layers = self.layers_with(old)
        assert layers, old
        for layer in layers:
            self.tensors[layer + new] = self.tensors.pop(layer + old)

    def merge_tensors(self, parts, merged):
        """Joins the rows of these tensors, in each layer that has them."""
        layers = self.layers_with(parts[0])
        assert layers, parts
        for layer in layers:
            tensors = [self.tensors.pop(layer + part) for part in parts]
            shape = (sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:])
            data = b"".join(tensor.data for tensor in tensors)
            self.tensors[layer + merged] = _Tensor(tensors[0].type, shape, data)

    def rename_key(self, old, new):
        self.metadata[new] = self.metadata.pop(old)

    def rename_architecture(self, new):
        old = self.metadata["general.architecture"]
        self.metadata["general.architecture"] = new
        for key in [key for key in self.metadata if key.startswith(f"{old}.")]:
            self.rename_key(key, new + key.removeprefix(old))

    def write(self, path):
        specs = [TensorSpec(name, each.type, each.shape) for name, each in self.tensors.items()]
        offsets = write_header(path, self.metadata, specs)
        with path.open("r+b") as file:
            for tensor, offset in zip(self.tensors.values(), offsets, strict=True):
                file.seek(offset)
                file.write(tensor.data)
        return path

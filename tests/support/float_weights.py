"""Rewrites a model without MXFP4, for an oracle that would round the inputs of such matrices."""

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize

from tests.support.editable_model import EditableModel


def with_mxfp4_as_floats(path, folder):
    """Returns a file in `folder` with the same values, or `path` if no tensor is MXFP4."""
    model = EditableModel(path)
    quantized = {name: each for name, each in model.tensors.items() if each.type == Type.MXFP4}
    if not quantized:
        return path
    for name, tensor in quantized.items():
        values = dequantize(np.frombuffer(tensor.data, np.uint8), Type.MXFP4)
        model.add_floats(name, values.reshape(tensor.shape))
    return model.write(folder / path.name)

"""Rewrites a model without MXFP4, for an oracle that would round the inputs of such matrices."""

from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader
from gguf.quants import dequantize

from ntx_gds.modelfile.gguf_write import TensorSpec, write_header


def with_mxfp4_as_floats(path, folder):
    """Returns a file in `folder` with the same values, or `path` if no tensor is MXFP4."""
    reader = GGUFReader(path)
    if not any(tensor.tensor_type == Type.MXFP4 for tensor in reader.tensors):
        return path

    specs = []
    contents = []
    for tensor in reader.tensors:
        is_mxfp4 = tensor.tensor_type == Type.MXFP4
        shape = tuple(reversed(tensor.shape.tolist()))
        specs.append(TensorSpec(tensor.name, Type.F32 if is_mxfp4 else tensor.tensor_type, shape))
        contents.append(dequantize(tensor.data, Type.MXFP4) if is_mxfp4 else tensor.data)
    fields = reader.fields.items()
    metadata = {key: field.contents() for key, field in fields if not key.startswith("GGUF.")}

    out = folder / path.name
    offsets = write_header(out, metadata, specs)
    with out.open("r+b") as file:
        for values, offset in zip(contents, offsets, strict=True):
            file.seek(offset)
            file.write(values.tobytes())
    return out

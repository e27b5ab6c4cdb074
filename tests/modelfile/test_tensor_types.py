"""The types that the `gguf` package cannot decode give the values of llama.cpp f5e6915."""

import subprocess
import sys

import gguf
import numpy as np
import pytest

from ntx_gds.modelfile.tensor_types import BLOCK_SIZES, TYPES_BY_NAME, dequantize
from tests.support.converted.converter import llama_cpp_source

_DECODE_IN_GGUF_PY = """
import sys
sys.path.insert(0, sys.argv[1])
import gguf, numpy as np
tensor_type = gguf.GGMLQuantizationType(int(sys.argv[2]))
assert tensor_type.name == sys.argv[3]
data = np.frombuffer(sys.stdin.buffer.read(), np.uint8)
sys.stdout.buffer.write(gguf.dequantize(data, tensor_type).tobytes())
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q1_0", "Q2_0", "F8_E4M3"])
def test_any_bytes_decode_as_in_llama_cpp(name):
    tensor_type = TYPES_BY_NAME[name]
    _, block_bytes = BLOCK_SIZES[tensor_type]
    data = np.random.default_rng(0).integers(0, 256, (64, 128 * block_bytes), dtype=np.uint8)
    command = [sys.executable, "-c", _DECODE_IN_GGUF_PY, llama_cpp_source() / "gguf-py"]
    command += [str(int(tensor_type)), name]
    process = subprocess.run(command, input=data.tobytes(), capture_output=True, check=True)

    expected = np.frombuffer(process.stdout, np.float32).reshape(len(data), -1)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(dequantize(data, tensor_type), expected)


def test_the_gguf_package_is_left_as_it_is():
    assert set(gguf.GGML_QUANT_SIZES) == set(gguf.GGMLQuantizationType)

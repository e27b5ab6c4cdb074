import errno
import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader, quants

from tests.support.oracles import llama_cpp, llama_cpp_logits
from tests.support.tiny import write_tiny
from tools.synthetic import direct_write
from tools.synthetic.catalogue import SHAPES
from tools.synthetic.families import GptOss, Qwen35
from tools.synthetic.shapes import Shape
from tools.synthetic.write import random_blocks, tensor_specs, write_synthetic

# Eighty layers with grouped heads is what llama-quantize takes for a 70B.
NARROW_70B = Shape(
    80, 256, heads=2, kv_heads=1, head_dim=128, n_ff=256, vocab=1000, context=512, rope_factor=8
)


def spread_of_logits(model):
    return llama_cpp_logits(model, "The quick brown fox jumps over the lazy dog.")[1].std()


def layout(path):
    return [(tensor.name, tensor.tensor_type) for tensor in GGUFReader(path).tensors]


@pytest.mark.parametrize(
    "type", [Type.F32, Type.F16, *quants._type_traits], ids=lambda type: type.name
)
@pytest.mark.parametrize("std", [0.01, 1.0])
def test_random_blocks_have_the_deviation_asked_for(type, std):
    values = quants.dequantize(random_blocks(type, 128, 512, np.random.default_rng(1), std), type)
    assert values.shape == (128, 512)
    assert values.std() == pytest.approx(std, rel=0.15)
    assert abs(values.mean()) < 0.06 * std


@pytest.mark.parametrize(
    "options",
    [
        {"rope_freqs": True, "types": Type.Q4_K},
        {"arch": "qwen2", "tied": True, "types": Type.F16, "shards": 3, "alignment": 64},
        {
            "arch": "qwen3",
            "head_dim": 128,
            "types": lambda name: Type.Q6_K if "ffn" in name else Type.Q8_0,
        },
    ],
    ids=["llama", "qwen2", "qwen3"],
)
def test_llama_cpp_runs_tiny_models(options, tmp_path):
    assert 1.5 < spread_of_logits(write_tiny(tmp_path / "tiny.gguf", **options)) < 2.7


@pytest.mark.parametrize(("name", "gigabytes"), [("llama-3.1-70b", 42.5), ("qwen3-30b-a3b", 18.6)])
def test_models_are_as_large_as_the_real_ones(name, gigabytes):
    assert (
        round(sum(tensor.nbytes for tensor in tensor_specs(SHAPES[name], "Q4_K_M")) / 1e9, 1)
        == gigabytes
    )


def test_logits_stay_sane_through_eighty_layers(tmp_path):
    assert 1.5 < spread_of_logits(write_synthetic(NARROW_70B, tmp_path / "model.gguf")) < 2.7


@pytest.mark.parametrize(
    ("shape", "quant"),
    [
        (NARROW_70B, "Q4_K_M"),
        (replace(NARROW_70B, layers=9, tied=True), "Q5_K_M"),
        (replace(NARROW_70B, layers=2), "Q4_0"),
        (
            replace(
                NARROW_70B, layers=9, arch="qwen3moe", rope_factor=None, experts=16, experts_used=2
            ),
            "Q4_K_M",
        ),
        (
            Qwen35(
                12,
                256,
                4,
                1,
                64,
                256,
                "qwen35moe",
                1000,
                experts=16,
                experts_used=2,
                key_heads=1,
                value_heads=2,
            ),
            "Q4_K_M",
        ),
        (GptOss(2, 96, 4, 1, 64, 96, vocab=1000, experts=4, experts_used=2), "MXFP4_MOE"),
    ],
)
def test_types_and_order_are_those_of_llama_quantize(shape, quant, tmp_path):
    source, theirs = (
        write_synthetic(shape, tmp_path / "source.gguf", "Q8_0"),
        tmp_path / "theirs.gguf",
    )
    command = [llama_cpp("llama-quantize"), "--allow-requantize", source, theirs, quant, "1"]
    subprocess.run(command, check=True, capture_output=True)
    assert [(tensor.name, tensor.type) for tensor in tensor_specs(shape, quant)] == layout(theirs)


@pytest.mark.parametrize("direct_works", [True, False])
def test_spans_repeat_their_source_across_chunks(direct_works, tmp_path, monkeypatch):
    real_open = os.open

    def refuse_direct(path, flags):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags)

    path = tmp_path / "file"
    path.write_bytes(b"x" * 20_001)
    source = np.arange(1, 252, dtype=np.uint8)
    with monkeypatch.context() as patch:
        patch.setattr(direct_write, "_CHUNK_BYTES", 8192)
        patch.setattr(os, "open", real_open if direct_works else refuse_direct)
        direct_write.fill(path, [direct_write.Span(100, 19_000, source, phase=7)])
    assert path.read_bytes() == bytes(100) + np.resize(
        np.roll(source, -7), 19_000
    ).tobytes() + bytes(901)

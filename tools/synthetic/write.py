"""Writes a GGUF of random weights in the shape of a real model, for benchmarks. llama.cpp runs it too.

python -m tools.synthetic llama-3.1-70b 70b.gguf --quant Q4_K_M
"""

import argparse
import sys
import time
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, LlamaFileType

from ntx_gds.hub.convert.rope_factors import llama3_rope_factors
from ntx_gds.modelfile.gguf_write import TensorSpec, write_header
from tools.synthetic.blocks import Bytes, Type, random_blocks
from tools.synthetic.catalogue import SHAPES
from tools.synthetic.direct_write import Span, fill
from tools.synthetic.routers import skewed_router
from tools.synthetic.shapes import ROUTER, Shape, is_small
from tools.synthetic.vocab import byte_level_vocab

__all__ = ["QUANTS", "random_blocks", "tensor_specs", "write_synthetic"]

QUANTS = (
    "Q4_K_M",
    "Q5_K_M",
    "Q6_K",
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "F16",
    "BF16",
    "MXFP4_MOE",
)
_FOR_ODD_ROWS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}

# Matrices repeat a pool of 256-value runs. Its length is a prime above any row count, so no two rows are alike.
_POOL_RUNS = (131_071, 524_287, 1_048_573)
_SPECIALS = {
    0: "<|begin_of_text|>",
    1: "<|end_of_text|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    9: "<|eot_id|>",
}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content + '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)


def write_synthetic(shape: Shape, out: Path, quant: str = "Q4_K_M", seed: int = 0) -> Path:
    tensors = tensor_specs(shape, quant)
    partial = out.with_name(f"{out.name}.partial")
    try:
        offsets = write_header(partial, _metadata(shape, quant), tensors)
        header = Span(0, offsets[0], np.fromfile(partial, np.uint8, count=offsets[0]))
        weights = _Weights(shape, np.random.default_rng(seed))
        fill(partial, [header, *map(weights.span, tensors, offsets)])
        return partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)


def tensor_specs(shape: Shape, quant: str) -> list[TensorSpec]:
    return [
        TensorSpec(
            name,
            Type.F32
            if is_small(name, sizes)
            else _fitting(_matrix_type(shape, quant, name), sizes),
            sizes,
        )
        for name, sizes in shape.tensors().items()
    ]


def _fitting(type: Type, sizes: tuple[int, ...]) -> Type:
    return _FOR_ODD_ROWS[type] if sizes[-1] % GGML_QUANT_SIZES[type][0] else type


def _matrix_type(shape: Shape, quant: str, name: str) -> Type:
    """The type that llama-quantize gives this matrix."""
    if name.endswith(ROUTER):
        return Type.F32
    if quant == "MXFP4_MOE":
        return Type.MXFP4 if "_exps." in name else Type.Q8_0
    base = Type.__members__[quant.removesuffix("_M")]
    if name == ("token_embd.weight" if shape.tied else "output.weight"):
        return base if base in (Type.Q8_0, Type.F16, Type.BF16) else Type.Q6_K
    if not quant.endswith("_M") or not any(
        part in name for part in (".attn_v.", ".attn_qkv.", ".ffn_down")
    ):
        return base
    layer, first, last = int(name.split(".")[1]), shape.layers // 8, 7 * shape.layers // 8
    if not first <= layer < last or (layer - first) % 3 == 2:
        return Type.Q6_K
    is_70b = shape.arch == "llama" and shape.layers == 80 and shape.heads != shape.kv_heads
    return Type.Q5_K if is_70b and ".attn_v." in name else base


def _metadata(shape: Shape, quant: str) -> dict[str, Any]:
    specials = [_SPECIALS.get(index, f"<|reserved_{index}|>") for index in range(256)]
    return {
        **shape.metadata(),
        "general.name": "synthetic",
        "general.file_type": LlamaFileType[f"MOSTLY_{quant}"].value,
        "general.quantization_version": GGML_QUANT_VERSION,
        **byte_level_vocab(
            shape.vocab, specials, "llama-bpe", bos="<|begin_of_text|>", eos="<|eot_id|>"
        ),
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": _TEMPLATE,
    }


class _Weights:
    def __init__(self, shape: Shape, rng: np.random.Generator) -> None:
        self._shape, self._rng = shape, rng
        self._pools: dict[tuple[Type, float], Bytes] = {}
        most_rows = max(prod(sizes[:-1]) for sizes in shape.tensors().values())
        self._runs = next(runs for runs in _POOL_RUNS if runs > most_rows)

    def span(self, tensor: TensorSpec, offset: int) -> Span:
        if is_small(tensor.name, tensor.shape):
            return Span(offset, tensor.nbytes, self._vector(tensor))
        if tensor.name.endswith(ROUTER):
            router = skewed_router(
                self._shape.experts, self._shape.experts_used, self._shape.n_embd, self._rng
            )
            return Span(offset, tensor.nbytes, router.ravel().view(np.uint8))
        pool = self._pool(tensor.type, self._shape.std(tensor.name, tensor.shape[-1]))
        return Span(
            offset,
            tensor.nbytes,
            pool.ravel(),
            phase=int(self._rng.integers(self._runs)) * pool.shape[1],
        )

    def _pool(self, type: Type, std: float) -> Bytes:
        if (type, std) not in self._pools:
            self._pools[type, std] = random_blocks(type, self._runs, 256, self._rng, std)
        return self._pools[type, std]

    def _vector(self, tensor: TensorSpec) -> Bytes:
        shape = self._shape
        if tensor.name == "rope_freqs.weight" and shape.rope_factor:
            return llama3_rope_factors(shape.head_dim, shape.rope_base, shape.rope_factor).view(
                np.uint8
            )
        spread = (
            0 if tensor.name.endswith(".ffn_gate_inp.bias") else 0.1
        )  # it would add to the router's skew
        return shape.floats(tensor.name, tensor.shape, self._rng, spread).ravel().view(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.synthetic", description=__doc__.splitlines()[0]
    )
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--quant", type=str.upper, choices=QUANTS, default="Q4_K_M")
    parser.add_argument("--layers", type=int, help="instead of the real model's number")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.layers is not None and options.layers < 1:
        parser.error("--layers must be at least 1")
    shape = replace(SHAPES[options.name], layers=options.layers or SHAPES[options.name].layers)
    started = time.monotonic()
    try:
        gigabytes = (
            write_synthetic(shape, options.out, options.quant, options.seed).stat().st_size / 1e9
        )
    except OSError as error:
        sys.exit(f"error: cannot write {options.out}: {error.strerror}")
    print(f"{options.out}: {gigabytes:.2f} GB in {time.monotonic() - started:.1f} s")

"""Random weights, made directly in any of GGUF's block formats."""

from functools import cache

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import NVFP4, dequantize, quantize
from numpy.typing import NDArray

Type = GGMLQuantizationType
Bytes = NDArray[np.uint8]

_FLOATS = (Type.F32, Type.F16, Type.BF16)
# Where a block's half-precision scale is, if not at byte 0.
_SCALE_AT = {Type.Q2_K: 80, Type.Q3_K: 108, Type.Q6_K: 208, Type.TQ1_0: 52, Type.TQ2_0: 64}
# These have unsigned quants, and a minimum after the scale. This multiple of the scale centres them on zero.
_MINIMUM = {Type.Q4_1: -7.5, Type.Q5_1: -15.5, Type.Q2_K: 1.5, Type.Q4_K: 7.5, Type.Q5_K: 15.5}


def random_blocks(
    type: Type, rows: int, columns: int, rng: np.random.Generator, std: float = 0.02
) -> Bytes:
    """A matrix as (rows, bytes per row), with values of mean 0 and about that deviation.

    Scales are finite and differ from block to block. Every other bit is random.
    """
    block_values = GGML_QUANT_SIZES[type][0]
    if columns % block_values:
        raise ValueError(
            f"a {type.name} row holds a multiple of {block_values} values, not {columns}"
        )
    if type in _FLOATS:
        values = rng.standard_normal((rows, columns), dtype=np.float32) * np.float32(std)
        return np.asarray(quantize(values, type)).view(np.uint8)
    return _blocks(type, rows * columns // block_values, std / _unit_std(type), rng).reshape(
        rows, -1
    )


@cache
def _unit_std(type: Type) -> float:
    return float(dequantize(_blocks(type, 512, 1.0, np.random.default_rng(0)), type).std())


def _blocks(type: Type, count: int, scale: float, rng: np.random.Generator) -> Bytes:
    blocks = rng.integers(0, 256, (count, GGML_QUANT_SIZES[type][1]), dtype=np.uint8)
    scales = scale * rng.uniform(0.5, 1.5, (count, 4 if type == Type.NVFP4 else 1))
    if type == Type.MXFP4:  # a power of two, biased by 127
        blocks[:, :1] = np.round(np.log2(scales)) + 127
    elif type == Type.NVFP4:  # four unsigned 8-bit floats
        blocks[:, :4] = NVFP4.fp32_to_ue4m3(scales)
    elif type in _MINIMUM:
        minimums = scales * _MINIMUM[type] * rng.uniform(0.8, 1.2, scales.shape)
        _store_halves(blocks, type, np.hstack([scales, minimums]))
    else:  # random signs cancel the mean of a lopsided code book
        _store_halves(blocks, type, scales * rng.choice([-1.0, 1.0], scales.shape))
    return blocks


def _store_halves(blocks: Bytes, type: Type, values: NDArray[np.float64]) -> None:
    halves = values.astype(np.float16)
    if (
        type == Type.IQ1_M
    ):  # spread over the top four bits of the last four 16-bit words, low bits first
        nibbles = (halves.view(np.uint16) >> np.array([0, 4, 8, 12])) & 0xF
        blocks[:, -7::2] = (blocks[:, -7::2] & 0xF) | (nibbles << 4)
    else:
        start = _SCALE_AT.get(type, 0)
        blocks[:, start : start + 2 * halves.shape[1]] = halves.view(np.uint8)

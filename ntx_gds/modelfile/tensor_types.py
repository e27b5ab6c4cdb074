"""Lists ggml's tensor types, with the newest ones, which the released `gguf` package lacks.

Code that takes any type gets its sizes and values from here, and not from that package.
"""

from collections.abc import Callable

import gguf.quants
import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array


def _unlisted_type(name: str, number: int) -> Type:
    """Makes a `Type` that the enum need not list, as `enum.Flag` does for its combinations.

    So the package stays as it is, for other code in the process. Types compare by number.
    """
    tensor_type = int.__new__(Type, number)
    tensor_type._name_ = name
    tensor_type._value_ = number
    return tensor_type


Q2_0 = _unlisted_type("Q2_0", 42)
F8_E4M3 = _unlisted_type("F8_E4M3", 43)

# Each type has the number of values in a block, and the block's size in bytes.
BLOCK_SIZES: dict[Type, tuple[int, int]] = GGML_QUANT_SIZES | {Q2_0: (64, 18), F8_E4M3: (1, 1)}
TYPES_BY_NUMBER = {int(tensor_type): tensor_type for tensor_type in BLOCK_SIZES}
TYPES_BY_NAME = {tensor_type.name: tensor_type for tensor_type in BLOCK_SIZES}


def dequantize(data: Array, tensor_type: Type) -> Array:
    """Converts bytes, whose last axis is whole blocks, to float32."""
    if tensor_type not in _DECODERS:
        values: Array = gguf.quants.dequantize(data, tensor_type)
        return values
    _, block_bytes = BLOCK_SIZES[tensor_type]
    blocks = data.reshape(-1, block_bytes)
    return _DECODERS[tensor_type](blocks).reshape(*data.shape[:-1], -1)


def _decode_q1_0(blocks: Array) -> Array:
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    values: Array = _leading_scales(blocks) * (2 * bits.astype(np.float32) - 1)
    return values


def _decode_q2_0(blocks: Array) -> Array:
    codes = (blocks[:, 2:, None] >> np.array([0, 2, 4, 6], np.uint8)) & 3
    levels = codes.reshape(len(blocks), -1).astype(np.float32) - 1
    values: Array = _leading_scales(blocks) * levels
    return values


def _leading_scales(blocks: Array) -> Array:
    return blocks[:, :2].copy().view(np.float16).astype(np.float32)


def _decode_f8_e4m3(blocks: Array) -> Array:
    codes = np.arange(128)
    exponents = codes >> 3
    mantissas = (codes & 7) / 8
    magnitudes = np.where(exponents, (1 + mantissas) * 2.0 ** (exponents - 7), mantissas / 64)
    magnitudes[-1] = np.nan
    values: Array = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)[blocks]
    return values


_DECODERS: dict[Type, Callable[[Array], Array]] = {
    Type.Q1_0: _decode_q1_0,
    Q2_0: _decode_q2_0,
    F8_E4M3: _decode_f8_e4m3,
}

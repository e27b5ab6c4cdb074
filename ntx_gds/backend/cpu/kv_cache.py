"""Specifies the paged KV cache in NumPy: its bytes, its slots, and the keys that a row sees."""

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE, Dims, KVType

_MAX_F16 = 65504.0
_Q8_BLOCK = 32  # This many values share a scale.


def pack_kv(kv: Array, dims: Dims) -> Array:
    """Converts floats, [token, k or v, KV head, head_dim], to the cache's [token, byte]."""
    return pack_values(kv, dims.kv_type)


def pack_values(kv: Array, kv_type: KVType) -> Array:
    """Converts each token's floats, of any shape, to the cache's [token, byte].

    A q8_0 slot has all its int8 values first, and then their FP16 scales. No padding is returned.
    """
    num_tokens = len(kv)
    values = np.clip(kv, -_MAX_F16, _MAX_F16).reshape(num_tokens, -1)
    if kv_type == "f16":
        return values.astype(np.float16).view(np.uint8)

    blocks = values.reshape(num_tokens, -1, _Q8_BLOCK)
    scales = np.abs(blocks).max(-1) / np.float32(127)
    divisors = np.where(scales > 0, scales, 1)
    quants = np.rint(blocks / divisors[..., None]).astype(np.int8).reshape(num_tokens, -1)
    return np.concatenate([quants.view(np.uint8), scales.astype(np.float16).view(np.uint8)], axis=1)


def unpack_kv(packed: Array, dims: Dims) -> Array:
    """Converts the cache's [token, byte] to float32 [token, k or v, KV head, head_dim]."""
    values = unpack_values(packed, dims.kv_slot_values, dims.kv_type)
    return values.reshape(len(packed), -1, dims.n_head_kv, dims.head_dim)


def unpack_values(packed: Array, num_values: int, kv_type: KVType) -> Array:
    """Converts the cache's [token, byte] to float32 [token, value]."""
    if kv_type == "f16":
        return packed.view(np.float16).astype(np.float32)
    num_blocks = num_values // _Q8_BLOCK
    quants = packed[:, :num_values].view(np.int8).reshape(len(packed), num_blocks, _Q8_BLOCK)
    scales = packed[:, num_values : num_values + 2 * num_blocks].view(np.float16)
    values: Array = quants * scales.astype(np.float32)[..., None]
    return values.reshape(len(packed), num_values)


def kv_slots_of(pages: Array, first_key: int, num_keys: int) -> Array:
    """Returns the KV slots of a sequence's keys, from `first_key` up to `num_keys`."""
    keys = np.arange(first_key, num_keys)
    slots: Array = pages[keys // PAGE_SIZE] * PAGE_SIZE + keys % PAGE_SIZE
    return slots


def unpack_tree_mask(tree_mask: Array) -> Array:
    """Converts int32 [row, word] to bool [row, bit]."""
    return np.unpackbits(tree_mask.view(np.uint8), axis=1, bitorder="little").astype(bool)


def visibility(visible: Array, tree_mask: Array, num_keys: int, window: int) -> Array:
    """Returns bool [row, key], which tells whether the row attends to the key. See `Rows`."""
    bit_of_key = np.arange(num_keys) - visible[:, None]  # It is negative for the visible keys.
    # One more bit, which is never set, stands for all the keys past the end of the tree mask.
    bits = np.pad(unpack_tree_mask(tree_mask), ((0, 0), (0, 1)))
    last_bit = bits.shape[1] - 1
    is_in_tree_mask = np.take_along_axis(bits, np.clip(bit_of_key, 0, last_bit), axis=1)
    mask: Array = (bit_of_key < 0) | is_in_tree_mask
    if window:
        seen_from_here_on = mask[:, ::-1].cumsum(1)[:, ::-1]
        mask &= seen_from_here_on <= window
    return mask


def picked_keys(picks: Array, num_keys: int) -> Array:
    """Returns bool [row, key], from each row's list of keys, which is padded with -1."""
    mask = np.zeros((len(picks), num_keys + 1), bool)  # The padding marks the spare last key.
    np.put_along_axis(mask, picks, True, axis=1)
    return mask[:, :num_keys]

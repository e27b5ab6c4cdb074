"""Generates the headers that hold the codebooks (ggml's grids) of the weight types."""

from collections.abc import Iterable

import gguf
import numpy as np

# IQ1_M shares IQ1_S's codebook.
_TYPE_NAMES = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
# Where each value's rank goes in its 16-bit entry, as kernels/cpu/codebook.h reads it.
_RANK_SHIFTS = (12, 8, 4, 0, 14, 10, 6, 2)


def grid_headers() -> dict[str, str]:
    """Returns the text of each header, by the name that includes it, such as `grids/iq2_s.h`."""
    return {f"grids/{name.lower()}.h": _grid_header(name) for name in _TYPE_NAMES}


def _grid_header(type_name: str) -> str:
    codec = getattr(gguf.quants, type_name)
    codec.init_grid()
    values = codec.grid.reshape(codec.grid_shape)
    ranks = np.searchsorted(codec.grid_map, values)
    shifts = _RANK_SHIFTS[: ranks.shape[1]]
    entries = (ranks << shifts).sum(axis=1)
    low_bytes = entries & 0xFF
    high_bytes = entries >> 8
    return f"""#pragma once
#include "cpu/vector.h"
static _Alignas(64) const uint16_t {type_name}_ENTRIES[] = {{{_listed(entries)}}};
static _Alignas(64) const uint8_t {type_name}_LOW_BYTES[] = {{{_listed(low_bytes)}}};
static _Alignas(64) const uint8_t {type_name}_HIGH_BYTES[] = {{{_listed(high_bytes)}}};
static const Codebook {type_name}_GRID = {{
    {len(entries)}, {type_name}_ENTRIES, {type_name}_LOW_BYTES, {type_name}_HIGH_BYTES}};
"""


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(str(number) for number in numbers)

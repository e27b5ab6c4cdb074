"""Carries the sampling settings of `generation_config.json` into a GGUF's metadata."""

from pathlib import Path
from typing import Any

import numpy as np
from gguf import Keys

from ntx_gds.hub.convert.hf_files import read_json

_FLOAT_KEYS = {
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "repetition_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
}
_MAX_INT32 = (1 << 31) - 1


def sampling_metadata(folder: Path) -> dict[str, Any]:
    """Returns the keys with the types that llama.cpp's converter gives them.

    A value that does not fit its type is left out. Whoever reads the file checks the ranges.
    """
    config = read_json(folder / "generation_config.json")
    metadata: dict[str, Any] = {}
    for name, key in _FLOAT_KEYS.items():
        if _is_number(config.get(name)):
            metadata[key] = np.float32(config[name])
    top_k: Any = config.get("top_k")
    if _is_number(top_k) and top_k == int(top_k):
        metadata[Keys.General.SAMPLING_TOP_K] = np.int32(top_k)
    return metadata


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= _MAX_INT32

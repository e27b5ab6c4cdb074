"""Corrects a header that counts a multi-token prediction (MTP) layer which the file never had."""

from collections.abc import Collection
from typing import Any

_BLOCK_COUNT = "deepseek4.block_count"
_MTP_LAYERS = "deepseek4.nextn_predict_layers"


def without_absent_mtp_layers(
    metadata: dict[str, Any], tensor_names: Collection[str]
) -> dict[str, Any]:
    """Drops DeepSeek-V4's count of MTP layers if the first is an ordinary one, as llama.cpp does.

    Otherwise the model would run without its last layer.
    """
    block_count = metadata.get(_BLOCK_COUNT)
    mtp_layers = metadata.get(_MTP_LAYERS)
    if not (isinstance(block_count, int) and isinstance(mtp_layers, int)):
        return metadata
    if f"blk.{block_count - mtp_layers}.nextn.eh_proj.weight" in tensor_names:
        return metadata
    return {key: value for key, value in metadata.items() if key != _MTP_LAYERS}

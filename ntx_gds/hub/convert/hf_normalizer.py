"""Carries a `tokenizer.json`'s normalizer into a GGUF, and refuses what a GGUF cannot say."""

from pathlib import Path
from typing import Any

from ntx_gds.hub.convert.hf_files import unsupported_tokenizer
from ntx_gds.hub.convert.hf_pretokenizer import flatten_steps, is_byte_level
from ntx_gds.tokenizer.normalizer import LOWERCASE_KEY, NFC_KEY

# A GGUF has a flag for each step, and they apply in this order.
_KEYS = {"NFC": NFC_KEY, "Lowercase": LOWERCASE_KEY}
# SentencePiece does these by itself.
_SENTENCEPIECE_STEPS = (
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
)


def normalizer_metadata(folder: Path, tokenizer_json: dict[str, Any]) -> dict[str, bool]:
    """Returns the `tokenizer.ggml.normalizer.*` keys that the tokenizer needs."""
    steps = flatten_steps(tokenizer_json.get("normalizer"))
    if not is_byte_level(tokenizer_json):
        steps = [step for step in steps if step not in _SENTENCEPIECE_STEPS]

    names = [step["type"] for step in steps]
    if names != [name for name in _KEYS if name in names]:
        raise unsupported_tokenizer(
            folder,
            f"tokenizer.json has the normalizer {names!r:.200}, "
            "and only NFC, Lowercase or both in that order can be kept",
        )
    return {_KEYS[name]: True for name in names}

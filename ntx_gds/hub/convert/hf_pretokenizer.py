"""Finds the `tokenizer.ggml.pre` name whose rule splits text as a `tokenizer.json` does."""

from typing import Any

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT4 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"

_RULES = {
    ("gpt-2 words",): "gpt-2",
    ("single digits", "gpt-2 words"): "smollm",
    (_GPT4, "bytes"): "llama-bpe",
    (f"only {_GPT4}", "bytes"): "dbrx",
    (rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}", "bytes"): "qwen2",
    (
        rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",
        "bytes",
    ): "tekken",
}


def pre_name(tokenizer: dict[str, Any]) -> str | None:
    # A GGUF has no normalizer. Qwen's NFC changes only decomposed accents, and llama.cpp leaves it out too.
    if any(step["type"] != "NFC" for step in steps(tokenizer.get("normalizer"))):
        return None
    return _RULES.get(tuple(_describe(step) for step in steps(tokenizer.get("pre_tokenizer"))))


def steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The parts of a normalizer or pre-tokenizer, with sequences flattened."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [
        step
        for part in stage.get("pretokenizers", stage.get("normalizers", []))
        for step in steps(part)
    ]


def _describe(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2 words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "single digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return pattern
        case {
            "type": "Split",
            "pattern": {"Regex": str(pattern)},
            "behavior": "Removed",
            "invert": True,
        }:
            return f"only {pattern}"
    return "unknown"

"""Finds the value of `tokenizer.ggml.pre` that splits text as a `tokenizer.json` does."""

from typing import Any

from tokenizers import models

# These patterns are spelled exactly as `tokenizer.json` files spell them.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WORD = _WORD_PREFIX + r"\p{L}+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+|{_WORD_PREFIX}{_UPPER}+{_LOWER}*"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_GPT4 = rf"{_CONTRACTIONS}|{_WORD}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTIONS}|{_WORD}|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"

# A key lists the steps of a pre-tokenizer, as `_describe_step` puts them.
_NAMES = {
    ("gpt-2 words",): "gpt-2",
    ("single digits", "gpt-2 words"): "smollm",
    (_GPT4, "bytes"): "llama-bpe",
    (f"only {_GPT4}", "bytes"): "dbrx",
    (_QWEN2, "bytes"): "qwen2",
    (_TEKKEN, "bytes"): "tekken",
}


def pre_tokenizer_name(tokenizer_json: dict[str, Any]) -> str | None:
    """Returns GGUF's name for the tokenizer's pre-tokenizer, or None if there is none for it."""
    steps = flatten_steps(tokenizer_json.get("pre_tokenizer"))
    return _NAMES.get(tuple(_describe_step(step) for step in steps))


def is_byte_level(tokenizer_json: dict[str, Any]) -> bool:
    steps = flatten_steps(tokenizer_json.get("pre_tokenizer"))
    return any(step["type"] == "ByteLevel" for step in steps)


def needs_ignore_merges(tokenizer_json: dict[str, Any]) -> bool:
    """Tells whether the tokenizer looks up whole words, and has some that no merges build."""
    model = tokenizer_json["model"]
    if not model.get("ignore_merges"):
        return False
    vocab = model["vocab"]
    pairs = [merge_pair(merge) for merge in model["merges"]]
    # The library raises a bare Exception for a merge of unknown tokens.
    known_pairs = [pair for pair in pairs if {*pair, "".join(pair)} <= vocab.keys()]
    bpe = models.BPE(vocab, known_pairs)
    added = {entry["content"] for entry in tokenizer_json.get("added_tokens", [])}
    return any(len(bpe.tokenize(word)) > 1 for word in vocab.keys() - added)


def merge_pair(merge: str | list[str]) -> tuple[str, str]:
    """Returns the two symbols of a merge, which older files join with a space."""
    left, right = merge.split(" ") if isinstance(merge, str) else merge
    return left, right


def flatten_steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Lists the steps of a normalizer or pre-tokenizer, which may be nested in sequences."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    steps = []
    for inner_stage in stage.get("pretokenizers", stage.get("normalizers", [])):
        steps += flatten_steps(inner_stage)
    return steps


def _describe_step(step: dict[str, Any]) -> str:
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

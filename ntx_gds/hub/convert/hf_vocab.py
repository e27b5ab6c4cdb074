"""Turns a transformers tokenizer into a GGUF's `tokenizer.*` keys."""

import re
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from ntx_gds.errors import NtxError
from ntx_gds.hub.convert.hf_files import read_json
from ntx_gds.hub.convert.hf_pretokenizer import pre_name, steps
from ntx_gds.hub.convert.sentencepiece_model import Piece, read_sentencepiece

Pieces = dict[int, Piece]
Keys = dict[str, Any]

_BYTE = re.compile("<0x[0-9A-F]{2}>")
_MARKER = re.compile(
    r"<[|｜].*[|｜]>"
)  # a control token, even where the tokenizer forgets to say so
_ADDED_SCORE = -1000.0
# Readers of a GGUF stop at these without being told.
_KNOWN_STOPS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>")


def vocab_metadata(folder: Path, size: int) -> Keys:
    """`size` is the embedding's number of rows. Those that no token uses are padded."""
    try:
        return _metadata(folder, size)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise NtxError(
            f"The tokenizer files in {folder} are malformed ({error!r}). Download them again."
        ) from None


def _metadata(folder: Path, size: int) -> Keys:
    tokenizer, settings = (
        read_json(folder / "tokenizer.json"),
        read_json(folder / "tokenizer_config.json"),
    )
    pieces, keys = _base(folder, tokenizer)
    pieces |= _added(folder, tokenizer, settings, pieces)
    if max(pieces) >= size:
        raise _refuse(
            folder, f"it has token {max(pieces):,}, but the model has only {size:,} embeddings"
        )
    rows = [
        pieces.get(index) or Piece(f"[PAD{index}]", TokenType.UNUSED, _ADDED_SCORE)
        for index in range(size)
    ]
    tokens = [row.text for row in rows]
    keys |= {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [row.type.value for row in rows],
    }
    is_sentencepiece = keys["tokenizer.ggml.model"] == "llama"
    if is_sentencepiece:
        keys["tokenizer.ggml.scores"] = [row.score for row in rows]
        if settings.get("add_prefix_space") is not None:
            keys["tokenizer.ggml.add_space_prefix"] = bool(settings["add_prefix_space"])
    keys |= _special_keys(folder, size, merges=not is_sentencepiece) | _named_ids(settings, tokens)
    return keys | _extra_stops(folder, tokens, keys.get("tokenizer.ggml.eos_token_id"))


def _base(folder: Path, tokenizer: Keys) -> tuple[Pieces, Keys]:
    if any(step["type"] == "ByteLevel" for step in steps(tokenizer.get("pre_tokenizer"))):
        return _byte_level(folder, tokenizer)
    if (folder / "tokenizer.model").exists():
        return _sentencepiece(folder)
    if not tokenizer:
        raise _refuse(folder, "there is neither a tokenizer.json nor a tokenizer.model")
    return _sentencepiece_from_json(folder, tokenizer)


def _byte_level(folder: Path, tokenizer: Keys) -> tuple[Pieces, Keys]:
    pre = pre_name(tokenizer)
    if pre is None or tokenizer["model"].get("type", "BPE") != "BPE":
        raise _refuse(
            folder,
            "tokenizer.json splits text unlike GPT-2, SmolLM, Llama 3, Qwen 2 and Mistral's Tekken",
        )
    pieces = {
        index: Piece(text, TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()
    }
    return pieces, {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": pre}


def _sentencepiece(folder: Path) -> tuple[Pieces, Keys]:
    model = read_sentencepiece(folder / "tokenizer.model")
    if (
        not model.is_bpe
        or model.normalizes
        or not any(piece.type == TokenType.BYTE for piece in model.pieces)
    ):
        raise _refuse(
            folder, "tokenizer.model is not BPE with byte fallback and without normalization"
        )
    return dict(enumerate(model.pieces)), _sentencepiece_keys(model.adds_space)


def _sentencepiece_from_json(folder: Path, tokenizer: Keys) -> tuple[Pieces, Keys]:
    model = tokenizer["model"]
    if not model.get("byte_fallback") or "merges" not in model:
        raise _refuse(folder, "tokenizer.json is neither byte-level BPE nor BPE with byte fallback")
    merged = [
        "".join(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"]
    ]
    ranks = {
        text: rank for rank, text in enumerate(dict.fromkeys(merged))
    }  # an earlier merge needs a higher score
    types = {model.get("unk_token"): TokenType.UNKNOWN} | dict.fromkeys(
        filter(_BYTE.fullmatch, model["vocab"]), TokenType.BYTE
    )
    pieces = {
        index: Piece(text, types.get(text, TokenType.NORMAL), -float(ranks.get(text, len(ranks))))
        for text, index in model["vocab"].items()
    }
    adds_space = any(
        step["type"] == "Prepend"
        or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in steps(tokenizer.get("normalizer")) + steps(tokenizer.get("pre_tokenizer"))
    )
    return pieces, _sentencepiece_keys(adds_space)


def _sentencepiece_keys(adds_space: bool) -> Keys:
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.add_space_prefix": adds_space,
    }


def _added(folder: Path, tokenizer: Keys, settings: Keys, base: Pieces) -> Pieces:
    entries = {
        index: {"content": text} for text, index in read_json(folder / "added_tokens.json").items()
    }
    entries |= {entry["id"]: entry for entry in tokenizer.get("added_tokens", [])}
    entries |= {
        int(index): entry for index, entry in settings.get("added_tokens_decoder", {}).items()
    }
    unknown = {index for index, piece in base.items() if piece.type == TokenType.UNKNOWN}
    return {index: _added_piece(entry) for index, entry in entries.items() if index not in unknown}


def _added_piece(entry: Keys) -> Piece:
    if entry.get("special") or _MARKER.fullmatch(entry["content"]):
        return Piece(entry["content"], TokenType.CONTROL, _ADDED_SCORE)
    return Piece(
        entry["content"].replace("▁", " "), TokenType.USER_DEFINED, _ADDED_SCORE
    )  # matched in raw text


def _special_keys(folder: Path, size: int, merges: bool) -> Keys:
    """Merges, special ids, whether to add BOS, and chat templates."""
    collector = GGUFWriter(None, arch="")
    SpecialVocab(folder, load_merges=merges, n_vocab=size).add_to_gguf(collector, quiet=True)
    return {key: entry.value for key, entry in collector.kv_data[0].items()}


def _named_ids(settings: Keys, tokens: list[str]) -> Keys:
    """SpecialVocab looks these names up only among the added tokens of a tokenizer.json."""
    entries = {role: settings.get(f"{role}_token") for role in ("bos", "eos")}
    names = {
        role: entry["content"] if isinstance(entry, dict) else entry
        for role, entry in entries.items()
    }
    return {
        f"tokenizer.ggml.{role}_token_id": tokens.index(name)
        for role, name in names.items()
        if name in tokens
    }


def _extra_stops(folder: Path, tokens: list[str], eos: int | None) -> Keys:
    listed = read_json(folder / "generation_config.json").get("eos_token_id")
    stops = [
        stop for stop in (listed if isinstance(listed, list) else [listed]) if isinstance(stop, int)
    ]
    extra = [
        stop
        for stop in stops
        if 0 <= stop < len(tokens) and stop != eos and tokens[stop] not in _KNOWN_STOPS
    ]
    return dict(
        zip(("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"), extra, strict=False)
    )


def _refuse(folder: Path, why: str) -> NtxError:
    return NtxError(
        f"The tokenizer in {folder} cannot be converted: {why}. Use a GGUF of this model instead."
    )

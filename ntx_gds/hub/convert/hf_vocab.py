"""Turns a transformers tokenizer into a GGUF's `tokenizer.*` metadata."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from ntx_gds.errors import NtxError
from ntx_gds.hub.convert.hf_files import read_json
from ntx_gds.hub.convert.hf_pretokenizer import flatten_steps, pre_tokenizer_name
from ntx_gds.hub.convert.sentencepiece_model import Piece, read_sentencepiece

_Json = dict[str, Any]
_Metadata = dict[str, Any]

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# An added token that looks like this is a control token, even if the tokenizer does not say so.
_CONTROL_TOKEN = re.compile(r"<[|｜].*[|｜]>")
_ADDED_TOKEN_SCORE = -1000.0
# Readers of a GGUF stop at these without being told.
_KNOWN_STOP_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>")
# These are the only keys for stop tokens besides EOS.
_EXTRA_STOP_KEYS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")


@dataclass(frozen=True)
class _BaseVocab:
    """Holds a vocabulary without its added tokens, and the metadata that names its algorithm."""

    pieces: dict[int, Piece]  # by token id
    metadata: _Metadata


def vocab_metadata(folder: Path, vocab_size: int) -> _Metadata:
    """Returns the metadata for the tokenizer in a checkpoint's folder.

    `vocab_size` is the number of rows in the embedding. Ids that no token has are padded.
    """
    try:
        return _vocab_metadata(folder, vocab_size)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise NtxError(
            f"The tokenizer files in {folder} are malformed ({error!r}). Download them again."
        ) from None


def _vocab_metadata(folder: Path, vocab_size: int) -> _Metadata:
    tokenizer_json = read_json(folder / "tokenizer.json")
    tokenizer_config = read_json(folder / "tokenizer_config.json")
    base = _read_base_vocab(folder, tokenizer_json)
    added = _read_added_tokens(folder, tokenizer_json, tokenizer_config, base)
    pieces = _pad_vocab(folder, base.pieces | added, vocab_size)
    tokens = [piece.text for piece in pieces]

    metadata = dict(base.metadata)
    metadata["tokenizer.ggml.tokens"] = tokens
    metadata["tokenizer.ggml.token_type"] = [piece.type.value for piece in pieces]
    is_sentencepiece = metadata["tokenizer.ggml.model"] == "llama"
    if is_sentencepiece:
        metadata["tokenizer.ggml.scores"] = [piece.score for piece in pieces]
        add_prefix_space = tokenizer_config.get("add_prefix_space")
        if add_prefix_space is not None:
            metadata["tokenizer.ggml.add_space_prefix"] = bool(add_prefix_space)

    metadata |= _special_vocab_metadata(folder, vocab_size, load_merges=not is_sentencepiece)
    metadata |= _bos_eos_metadata(tokenizer_config, tokens)
    eos_id = metadata.get("tokenizer.ggml.eos_token_id")
    metadata |= _extra_stop_metadata(folder, tokens, eos_id)
    return metadata


def _read_base_vocab(folder: Path, tokenizer_json: _Json) -> _BaseVocab:
    pre_tokenizer_steps = flatten_steps(tokenizer_json.get("pre_tokenizer"))
    if any(step["type"] == "ByteLevel" for step in pre_tokenizer_steps):
        return _byte_level_vocab(folder, tokenizer_json)
    if (folder / "tokenizer.model").exists():
        return _sentencepiece_vocab(folder)
    if not tokenizer_json:
        raise _unsupported(folder, "there is neither a tokenizer.json nor a tokenizer.model")
    return _sentencepiece_vocab_from_json(folder, tokenizer_json)


def _byte_level_vocab(folder: Path, tokenizer_json: _Json) -> _BaseVocab:
    pre_tokenizer = pre_tokenizer_name(tokenizer_json)
    if pre_tokenizer is None or tokenizer_json["model"].get("type", "BPE") != "BPE":
        raise _unsupported(
            folder,
            "tokenizer.json splits text unlike GPT-2, SmolLM, Llama 3, Qwen 2 and Mistral's Tekken",
        )
    vocab = tokenizer_json["model"]["vocab"]
    pieces = {token_id: Piece(text, TokenType.NORMAL) for text, token_id in vocab.items()}
    metadata = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": pre_tokenizer}
    return _BaseVocab(pieces, metadata)


def _sentencepiece_vocab(folder: Path) -> _BaseVocab:
    model = read_sentencepiece(folder / "tokenizer.model")
    has_byte_fallback = any(piece.type == TokenType.BYTE for piece in model.pieces)
    if not model.is_bpe or model.normalizes or not has_byte_fallback:
        raise _unsupported(
            folder, "tokenizer.model is not BPE with byte fallback and without normalization"
        )
    pieces = dict(enumerate(model.pieces))
    return _BaseVocab(pieces, _sentencepiece_metadata(model.add_space_prefix))


def _sentencepiece_vocab_from_json(folder: Path, tokenizer_json: _Json) -> _BaseVocab:
    """Recovers scores from a list of merges: the earlier the merge, the higher its score."""
    model = tokenizer_json["model"]
    if not model.get("byte_fallback") or "merges" not in model:
        raise _unsupported(
            folder, "tokenizer.json is neither byte-level BPE nor BPE with byte fallback"
        )

    ranks: dict[str, int] = {}
    for merge in model["merges"]:
        pair = merge.split(" ") if isinstance(merge, str) else merge
        ranks.setdefault("".join(pair), len(ranks))

    types = {model.get("unk_token"): TokenType.UNKNOWN}
    for text in model["vocab"]:
        if _BYTE_TOKEN.fullmatch(text):
            types[text] = TokenType.BYTE

    pieces = {}
    for text, token_id in model["vocab"].items():
        rank = ranks.get(text, len(ranks))
        pieces[token_id] = Piece(text, types.get(text, TokenType.NORMAL), score=-float(rank))
    return _BaseVocab(pieces, _sentencepiece_metadata(_adds_space_prefix(tokenizer_json)))


def _adds_space_prefix(tokenizer_json: _Json) -> bool:
    steps = flatten_steps(tokenizer_json.get("normalizer"))
    steps += flatten_steps(tokenizer_json.get("pre_tokenizer"))
    for step in steps:
        if step["type"] == "Prepend":
            return True
        if step["type"] == "Metaspace" and step.get("prepend_scheme") != "never":
            return True
    return False


def _sentencepiece_metadata(add_space_prefix: bool) -> _Metadata:
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.add_space_prefix": add_space_prefix,
    }


def _read_added_tokens(
    folder: Path, tokenizer_json: _Json, tokenizer_config: _Json, base: _BaseVocab
) -> dict[int, Piece]:
    """Collects the added tokens from the three files that may list them. A later file wins."""
    entries = {}
    for text, token_id in read_json(folder / "added_tokens.json").items():
        entries[token_id] = {"content": text}
    for entry in tokenizer_json.get("added_tokens", []):
        entries[entry["id"]] = entry
    for token_id, entry in tokenizer_config.get("added_tokens_decoder", {}).items():
        entries[int(token_id)] = entry

    pieces = {}
    for token_id, entry in entries.items():
        base_piece = base.pieces.get(token_id)
        if base_piece and base_piece.type == TokenType.UNKNOWN:
            continue  # The unknown token is listed as added too, but keeps its type.
        pieces[token_id] = _added_piece(entry)
    return pieces


def _added_piece(entry: _Json) -> Piece:
    if entry.get("special") or _CONTROL_TOKEN.fullmatch(entry["content"]):
        return Piece(entry["content"], TokenType.CONTROL, _ADDED_TOKEN_SCORE)
    # A user-defined token is matched in the raw text, where a space is still a space.
    text = entry["content"].replace("▁", " ")
    return Piece(text, TokenType.USER_DEFINED, _ADDED_TOKEN_SCORE)


def _pad_vocab(folder: Path, pieces: dict[int, Piece], vocab_size: int) -> list[Piece]:
    """Returns a piece for each row of the embedding, with unused ones for the gaps."""
    max_id = max(pieces)
    if max_id >= vocab_size:
        raise _unsupported(
            folder, f"it has token {max_id:,}, but the model has only {vocab_size:,} embeddings"
        )
    padded = []
    for token_id in range(vocab_size):
        if token_id in pieces:
            padded.append(pieces[token_id])
        else:
            padded.append(Piece(f"[PAD{token_id}]", TokenType.UNUSED, _ADDED_TOKEN_SCORE))
    return padded


def _special_vocab_metadata(folder: Path, vocab_size: int, *, load_merges: bool) -> _Metadata:
    """Has the gguf package read the merges, special ids, BOS setting and chat templates."""
    special_vocab = SpecialVocab(folder, load_merges=load_merges, n_vocab=vocab_size)
    writer = GGUFWriter(None, arch="")  # It has no file, and only collects the metadata.
    special_vocab.add_to_gguf(writer, quiet=True)
    return {key: entry.value for key, entry in writer.kv_data[0].items()}


def _bos_eos_metadata(tokenizer_config: _Json, tokens: list[str]) -> _Metadata:
    """Finds BOS and EOS in the whole vocabulary. `SpecialVocab` looks only among added tokens."""
    metadata = {}
    for role in ("bos", "eos"):
        entry = tokenizer_config.get(f"{role}_token")
        text = entry["content"] if isinstance(entry, dict) else entry
        if text in tokens:
            metadata[f"tokenizer.ggml.{role}_token_id"] = tokens.index(text)
    return metadata


def _extra_stop_metadata(folder: Path, tokens: list[str], eos_id: int | None) -> _Metadata:
    """Records the stop tokens in `generation_config.json` that a reader would otherwise miss."""
    listed = read_json(folder / "generation_config.json").get("eos_token_id")
    stop_ids = listed if isinstance(listed, list) else [listed]

    extra_ids = []
    for token_id in stop_ids:
        if not isinstance(token_id, int) or not 0 <= token_id < len(tokens):
            continue
        if token_id != eos_id and tokens[token_id] not in _KNOWN_STOP_TOKENS:
            extra_ids.append(token_id)
    return dict(zip(_EXTRA_STOP_KEYS, extra_ids, strict=False))


def _unsupported(folder: Path, reason: str) -> NtxError:
    return NtxError(
        f"The tokenizer in {folder} cannot be converted: {reason}. "
        "Use a GGUF of this model instead."
    )

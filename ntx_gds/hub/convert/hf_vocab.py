"""Turns a transformers tokenizer into a GGUF's `tokenizer.*` metadata."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from ntx_gds.errors import NtxError
from ntx_gds.hub.convert.hf_files import CONFIG, read_json, unsupported_tokenizer
from ntx_gds.hub.convert.hf_normalizer import normalizer_metadata
from ntx_gds.hub.convert.hf_pretokenizer import (
    flatten_steps,
    is_byte_level,
    merge_pair,
    needs_ignore_merges,
    pre_tokenizer_name,
)
from ntx_gds.hub.convert.sentencepiece_model import Piece, read_sentencepiece
from ntx_gds.text_files import decode_text
from ntx_gds.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from ntx_gds.tokenizer.vocabulary import STOP_IDS_KEY, SUPPRESS_KEY

_Json = dict[str, Any]
_Metadata = dict[str, Any]

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# An added token that looks like this is a control token, even if the tokenizer does not say so.
_CONTROL_TOKEN = re.compile(r"<[|｜].*[|｜]>")
_ADDED_TOKEN_SCORE = -1000.0
# Readers of a GGUF stop at these without being told.
_KNOWN_STOP_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>")
# These are llama.cpp's only keys for stop tokens besides EOS.
_EXTRA_STOP_KEYS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
# The gguf package's `SpecialVocab` opens these files by itself, and takes only plain UTF-8.
SPECIAL_VOCAB_FILES = (
    CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


@dataclass(frozen=True)
class _BaseVocab:
    """Holds a vocabulary without its added tokens, and the metadata that names its algorithm."""

    pieces: dict[int, Piece]  # by token id
    metadata: _Metadata


def vocab_metadata(folder: Path, vocab_size: int) -> _Metadata:
    """Returns the metadata for the tokenizer in a checkpoint's folder.

    `vocab_size` is the number of rows in the embedding. Ids that no token has are padded.
    """
    with _reporting_malformed_files(folder):
        return _vocab_metadata(folder, vocab_size) | text_rules_metadata(folder, vocab_size)


def text_rules_metadata(folder: Path, vocab_size: int) -> _Metadata:
    """Returns the part of `vocab_metadata` that has the normalizer and the suppressed tokens."""
    with _reporting_malformed_files(folder):
        normalizer = normalizer_metadata(folder, read_json(folder / "tokenizer.json"))
        return normalizer | _suppress_metadata(folder, vocab_size)


@contextmanager
def _reporting_malformed_files(folder: Path) -> Iterator[None]:
    try:
        yield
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
    if is_byte_level(tokenizer_json):
        return _byte_level_vocab(folder, tokenizer_json)
    if (folder / "tokenizer.model").exists():
        return _sentencepiece_vocab(folder)
    if not tokenizer_json:
        raise unsupported_tokenizer(
            folder, "there is neither a tokenizer.json nor a tokenizer.model"
        )
    return _sentencepiece_vocab_from_json(folder, tokenizer_json)


def _byte_level_vocab(folder: Path, tokenizer_json: _Json) -> _BaseVocab:
    pre_tokenizer = pre_tokenizer_name(tokenizer_json)
    if pre_tokenizer is None or tokenizer_json["model"].get("type", "BPE") != "BPE":
        raise unsupported_tokenizer(
            folder,
            "tokenizer.json splits text unlike GPT-2, SmolLM, Llama 3, Qwen 2 and Mistral's Tekken",
        )
    if not PRE_TOKENIZERS[pre_tokenizer].ignore_merges and needs_ignore_merges(tokenizer_json):
        raise unsupported_tokenizer(
            folder, f"tokenizer.json sets ignore_merges, which GGUF's {pre_tokenizer} does not have"
        )
    vocab = tokenizer_json["model"]["vocab"]
    pieces = {token_id: Piece(text, TokenType.NORMAL) for text, token_id in vocab.items()}
    metadata: _Metadata = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": pre_tokenizer}
    # SmolLM3 splits text as Llama 3 does, but adds no BOS. `tokenizer_config.json` overrules this.
    adds_tokens = "SpecialToken" in repr(tokenizer_json.get("post_processor"))
    if PRE_TOKENIZERS[pre_tokenizer].adds_bos and not adds_tokens:
        metadata["tokenizer.ggml.add_bos_token"] = False
    return _BaseVocab(pieces, metadata)


def _sentencepiece_vocab(folder: Path) -> _BaseVocab:
    model = read_sentencepiece(folder / "tokenizer.model")
    has_byte_fallback = any(piece.type == TokenType.BYTE for piece in model.pieces)
    if not model.is_bpe or model.normalizes or not has_byte_fallback:
        raise unsupported_tokenizer(
            folder, "tokenizer.model is not BPE with byte fallback and without normalization"
        )
    pieces = dict(enumerate(model.pieces))
    return _BaseVocab(pieces, _sentencepiece_metadata(model.add_space_prefix))


def _sentencepiece_vocab_from_json(folder: Path, tokenizer_json: _Json) -> _BaseVocab:
    """Recovers scores from a list of merges: the earlier the merge, the higher its score."""
    model = tokenizer_json["model"]
    if not model.get("byte_fallback") or "merges" not in model:
        raise unsupported_tokenizer(
            folder, "tokenizer.json is neither byte-level BPE nor BPE with byte fallback"
        )

    for step in flatten_steps(tokenizer_json.get("pre_tokenizer")):
        splits_at_spaces = step["type"] == "Metaspace" or step.get("pattern") == {"String": " "}
        if not splits_at_spaces:
            raise unsupported_tokenizer(
                folder, f"tokenizer.json has the pre_tokenizer {step['type']!r:.60}"
            )

    ranks: dict[str, int] = {}
    for merge in model["merges"]:
        ranks.setdefault("".join(merge_pair(merge)), len(ranks))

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
        raise unsupported_tokenizer(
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
    with TemporaryDirectory() as utf8_folder:
        _copy_as_utf8(folder, Path(utf8_folder))
        _drop_overridden_template(Path(utf8_folder))
        special_vocab = SpecialVocab(utf8_folder, load_merges=load_merges, n_vocab=vocab_size)
    writer = GGUFWriter(None, arch="")  # It has no file, and only collects the metadata.
    special_vocab.add_to_gguf(writer, quiet=True)
    return {key: entry.value for key, entry in writer.kv_data[0].items()}


def _copy_as_utf8(folder: Path, destination: Path) -> None:
    for pattern in SPECIAL_VOCAB_FILES:
        for path in filter(Path.is_file, folder.glob(pattern)):
            copy = destination / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(decode_text(path.read_bytes(), str(path)).encode())


def _drop_overridden_template(folder: Path) -> None:
    """Lets chat_template.jinja win, as in transformers. The gguf package prefers the config's."""
    config_path = folder / "tokenizer_config.json"
    if config_path.exists() and (folder / "chat_template.jinja").exists():
        config = read_json(config_path)
        config.pop("chat_template", None)
        config_path.write_text(json.dumps(config))


def _suppress_metadata(folder: Path, vocab_size: int) -> _Metadata:
    """Records the tokens that transformers' `generate` never samples."""
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / CONFIG
    listed = read_json(path).get("suppress_tokens") or []
    if not isinstance(listed, list) or any(type(token_id) is not int for token_id in listed):
        raise unsupported_tokenizer(folder, f"suppress_tokens in {path.name} is not a list of ids")
    token_ids = [token_id for token_id in listed if 0 <= token_id < vocab_size]
    return {SUPPRESS_KEY: token_ids} if token_ids else {}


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
    metadata: _Metadata = dict(zip(_EXTRA_STOP_KEYS, extra_ids, strict=False))
    if len(extra_ids) > len(_EXTRA_STOP_KEYS):
        metadata[STOP_IDS_KEY] = extra_ids
    return metadata

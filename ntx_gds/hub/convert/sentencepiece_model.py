"""Reads the few fields of a SentencePiece `tokenizer.model`, a protocol buffer, that a GGUF keeps."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType

from ntx_gds.hub.convert.hf_files import damaged

# Field numbers, from sentencepiece_model.proto.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_TRAINER_MODEL_TYPE, _BPE = 3, 2
_NORMALIZER_RULES, _NORMALIZER_DUMMY_PREFIX = 2, 3

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Piece(NamedTuple):
    text: str
    type: TokenType  # GGUF took its numbers from SentencePiece
    score: float = 0.0


@dataclass(frozen=True)
class SentencePieceModel:
    pieces: list[Piece]
    is_bpe: bool
    normalizes: bool
    adds_space: bool


def read_sentencepiece(path: Path) -> SentencePieceModel:
    try:
        fields = list(_fields(path.read_bytes()))
        trainer, normalizer = (
            dict(_fields(dict(fields)[number])) for number in (_TRAINER, _NORMALIZER)
        )
        return SentencePieceModel(
            pieces=[_piece(dict(_fields(value))) for number, value in fields if number == _PIECE],
            is_bpe=trainer.get(_TRAINER_MODEL_TYPE) == _BPE,
            normalizes=bool(normalizer.get(_NORMALIZER_RULES)),
            adds_space=bool(normalizer.get(_NORMALIZER_DUMMY_PREFIX, True)),
        )
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, struct.error):
        raise damaged(path, "it is not a SentencePiece model") from None


def _piece(fields: dict[int, Any]) -> Piece:
    (score,) = struct.unpack("<f", fields.get(_SCORE, bytes(4)))
    return Piece(fields[_TEXT].decode(), TokenType(fields.get(_TYPE, TokenType.NORMAL)), score)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        number, wire_type = divmod(_varint(stream), 8)
        if wire_type == _VARINT:
            yield number, _varint(stream)
            continue
        size = _varint(stream) if wire_type == _DELIMITED else _FIXED_BYTES[wire_type]
        if size > len(message) - stream.tell():
            raise ValueError("a field runs past the end")
        yield number, stream.read(size)


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number runs past 64 bits")

"""Reads the parts of a SentencePiece `tokenizer.model` that a GGUF keeps."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType

from ntx_gds.hub.convert.hf_files import damaged

_NOT_A_MODEL = "it is not a SentencePiece model"


class Piece(NamedTuple):
    """Describes a token of a vocabulary."""

    text: str
    type: TokenType  # GGUF took these numbers from SentencePiece.
    score: float = 0.0


@dataclass(frozen=True)
class SentencePieceModel:
    """Holds a model's pieces, by token id, and the settings that decide whether it converts."""

    pieces: list[Piece]
    is_bpe: bool
    normalizes: bool
    add_space_prefix: bool


def read_sentencepiece(path: Path) -> SentencePieceModel:
    """Parses a `tokenizer.model`, which is a protocol buffer."""
    # Every start imports this module, and only a conversion needs these packages.
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    try:
        proto = ModelProto.FromString(path.read_bytes())
    except (DecodeError, UnicodeDecodeError):
        raise damaged(path, _NOT_A_MODEL) from None

    # Every field is optional, so even an empty file parses. The two specs follow the pieces, which
    # makes them the proof that the file is not cut short.
    has_specs = proto.HasField("trainer_spec") and proto.HasField("normalizer_spec")
    if not has_specs or _has_unreadable_field(proto) or not all(map(_is_intact, proto.pieces)):
        raise damaged(path, _NOT_A_MODEL)

    return SentencePieceModel(
        pieces=[Piece(piece.piece, TokenType(piece.type), piece.score) for piece in proto.pieces],
        is_bpe=proto.trainer_spec.model_type == TrainerSpec.BPE,
        normalizes=bool(proto.normalizer_spec.precompiled_charsmap),
        add_space_prefix=proto.normalizer_spec.add_dummy_prefix,
    )


def _is_intact(piece: Any) -> bool:
    # protobuf returns bytes for a text that is not UTF-8.
    has_text = piece.HasField("piece") and isinstance(piece.piece, str)
    return has_text and not _has_unreadable_field(piece)


def _has_unreadable_field(message: Any) -> bool:
    """Tells whether a field of the schema has the wrong wire type or an undefined enum value.

    protobuf raises nothing for those. It sets the field aside as unknown, and gives the default.
    """
    from google.protobuf.unknown_fields import UnknownFieldSet

    schema_numbers = message.DESCRIPTOR.fields_by_number
    return any(field.field_number in schema_numbers for field in UnknownFieldSet(message))

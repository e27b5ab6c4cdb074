"""Turns the bytes of a user's file into text. Every reader of text comes through here.

The standard library tells UTF-8, UTF-16 and UTF-32 apart by the first bytes. A code page such as
Windows-1252 cannot be told from the others with certainty, so it is never guessed.
"""

import json

from ntx_gds.errors import NtxError

_SAVE_AS_UTF8 = "Save it as plain text in UTF-8."


def encoding_of(first_bytes: bytes) -> str:
    """Returns the name of the codec for a file, given at least its first four bytes."""
    return json.detect_encoding(first_bytes)


def decode_text(data: bytes, name: str) -> str:
    """Returns the text without its byte order mark, and with nothing else stripped or translated.

    Bytes that are not text raise an NtxError, whose message calls them `name`.
    """
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise NtxError(
            f"{name} is not valid {error.encoding.upper()} at byte {error.start:,}. It may be in "
            f"a code page such as Windows-1252, or not be text at all. {_SAVE_AS_UTF8}"
        ) from None
    if "\0" in text:
        raise NtxError(
            f"{name} has NUL bytes, so it is not plain text, or it mixes encodings. {_SAVE_AS_UTF8}"
        )
    return text

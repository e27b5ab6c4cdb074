"""Turns the bytes of a user's file into text. Every reader of text comes through here.

The standard library tells UTF-8, UTF-16 and UTF-32 apart by the first bytes. A code page such as
Windows-1252 cannot be told from the others with certainty, so it is never guessed.
"""

import io
import json
from collections.abc import Iterator
from itertools import count

from ntx_gds.errors import NtxError

_BOM = "\ufeff"
_SAVE_AS_UTF8 = "Save it as plain text in UTF-8."

# People mistake these formats for text. RTF and some PDFs would even decode without an error.
_DOCUMENT_SIGNATURES = {
    b"{\\rtf1": "an RTF document",
    b"%PDF-": "a PDF document",
    b"PK\x03\x04": "a zip archive, such as a .docx, .xlsx or .odt document",
    b"\xd0\xcf\x11\xe0": "an Office document, such as a .doc or .xls",
    b"\x1f\x8b": "compressed with gzip",
}


def encoding_of(first_bytes: bytes) -> str:
    """Returns the name of the codec for a file, given at least its first four bytes."""
    return json.detect_encoding(first_bytes)


def refuse_document(first_bytes: bytes, name: str) -> None:
    """Raises an NtxError that names the format, if the file is a document and not plain text.

    It needs at least the file's first eight bytes.
    """
    for signature, description in _DOCUMENT_SIGNATURES.items():
        if first_bytes.startswith(signature):
            raise NtxError(f"{name} is {description}. {_SAVE_AS_UTF8}")


def decode_text(data: bytes, name: str) -> str:
    """Returns the text without its byte order mark, and with nothing else stripped or translated.

    Bytes that are not text raise an NtxError, whose message calls them `name`.
    """
    refuse_document(data, name)
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise _undecodable(error, name, first_line=1) from None
    _refuse_nul(text, name, first_line=1)
    return text


def decode_lines(stream: io.BufferedReader, name: str, max_chars: int) -> Iterator[str]:
    """Yields each line without its line end, as soon as it arrives. Closes the stream at the end.

    It refuses what `decode_text` refuses, and a line of more than `max_chars` characters.
    """
    first_bytes = stream.peek()
    refuse_document(first_bytes, name)
    with io.TextIOWrapper(stream, encoding_of(first_bytes), newline="\n") as text_stream:
        for number in count(1):
            try:
                line = text_stream.readline(max_chars + 1)
            except UnicodeDecodeError as error:
                raise _undecodable(error, name, first_line=number) from None
            if not line:
                return
            if len(line) > max_chars:
                raise NtxError(
                    f"Line {number:,} of {name} is longer than the limit of {max_chars:,} "
                    "characters. Use a part of it."
                )
            _refuse_nul(line, name, first_line=number)
            # Any line may start with a byte order mark, since files get concatenated.
            yield line.removeprefix(_BOM).rstrip("\r\n")


def checked_text(text: str, name: str) -> str:
    """Refuses an argument or a typed line in which Python has escaped bytes that are not UTF-8.

    It drops a byte order mark, which `"$(cat FILE)"` passes on.
    """
    data = text.encode(errors="surrogateescape")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise NtxError(
            f"{name} is not valid UTF-8: it has the byte {error.object[error.start]:#04x}. "
            "Set the terminal to UTF-8, or convert the text to it."
        ) from None


def _undecodable(error: UnicodeDecodeError, name: str, first_line: int) -> NtxError:
    """Makes the message for an error in bytes that start on line `first_line` of the file."""
    valid_text = error.object[: error.start].decode(error.encoding, errors="replace")
    line = first_line + valid_text.count("\n")
    return NtxError(
        f"{name} is not valid {error.encoding.upper()}: line {line:,} has the byte "
        f"{error.object[error.start]:#04x}. It may be in a code page such as Windows-1252, "
        f"or not be text at all. {_SAVE_AS_UTF8}"
    )


def _refuse_nul(text: str, name: str, first_line: int) -> None:
    position = text.find("\0")
    if position >= 0:
        line = first_line + text.count("\n", 0, position)
        raise NtxError(
            f"{name} has a NUL byte on line {line:,}, so it is not plain text, or it mixes "
            f"encodings. {_SAVE_AS_UTF8}"
        )

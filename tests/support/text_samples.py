"""Provides text as people's programs save it, and files that people mistake for text."""

import gzip
import io
import zipfile

ENCODINGS = [
    "utf-8",
    "utf-8 with BOM",
    "utf-16-le",
    "utf-16-le with BOM",
    "utf-16-be with BOM",
    "utf-32-le with BOM",
]


def encode(text, encoding):
    codec, has_bom, _ = encoding.partition(" with BOM")
    return (f"\ufeff{text}" if has_bom else text).encode(codec)


def _docx():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("word/document.xml", "<w:t>Hello</w:t>")
    return data.getvalue()


# Each kind has its bytes, and a pattern for the cause that the message must name.
NOT_TEXT = {
    "windows-1252": ("one\ntwo\ncafé\n".encode("cp1252"), "line 3 has the byte 0xe9.*Windows-1252"),
    "docx": (_docx(), "docx"),
    "doc": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(16), "Office"),
    "pdf": (b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n", "PDF"),
    "rtf": (b"{\\rtf1\\ansi\\ansicpg1252 Hello\\par}", "RTF"),
    "gzip": (gzip.compress(b"Hello"), "gzip"),
    "png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not be text"),
    "zeros": (bytes(64), "NUL"),
    "appended utf-16": (b"one\n" + "two\n".encode("utf-16-le"), "NUL byte on line 2"),
    "cut utf-16": ("one\ntwo".encode("utf-16")[:-1], "not valid UTF-16.*line 2"),
}

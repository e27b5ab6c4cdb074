"""Tests the one place that turns bytes into text."""

import io
import os
import random

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.text_files import decode_lines, decode_text
from tests.support.text_samples import ENCODINGS, NOT_TEXT, encode

CHARACTERS = "ab \t\r\n\x1b\x85é天\u2028\ufeff🌆"


def lines_of(data, max_chars=100):
    stream = io.BufferedReader(io.BytesIO(data))
    return list(decode_lines(stream, "the input", max_chars))


def test_utf8_is_byte_exact():
    rng = random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices(CHARACTERS, k=rng.randrange(8))).lstrip("\ufeff")
        assert decode_text(text.encode(), "the input") == text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_each_encoding_gives_the_same_lines(encoding):
    data = encode("Hi 天\r\n\n a\u2028b \n\ufeff/exit", encoding)
    assert lines_of(data) == ["Hi 天", "", " a\u2028b ", "/exit"]


@pytest.mark.parametrize("kind", NOT_TEXT)
def test_lines_that_are_not_text_are_refused_with_their_cause(kind):
    data, cause = NOT_TEXT[kind]
    with pytest.raises(NtxError, match=cause):
        lines_of(data)


def test_the_line_of_a_late_error_is_right():
    with pytest.raises(NtxError, match="line 5,001 has the byte 0xe9"):
        lines_of(b"hello\n" * 5000 + b"caf\xe9\n")


def test_a_long_line_is_refused():
    with pytest.raises(NtxError, match="Line 2 of the input is longer than the limit of 5"):
        lines_of(b"1234\n123456\n", max_chars=5)


@pytest.mark.timeout(60)
def test_a_line_does_not_wait_for_the_next():
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as stream, open(write_end, "wb", buffering=0) as writer:
        lines = decode_lines(stream, "the input", max_chars=100)
        for text in ("1", "2"):
            writer.write(f"{text}\n".encode())
            assert next(lines) == text

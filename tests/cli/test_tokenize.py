"""Tests `tokenize`."""

import json
import subprocess
import sys

import pytest

from tests.support.vocabularies import BOS, IM_END, write_bpe

AWKWARD = " x\r\n\\n\ufeffé\r\x1b\n".encode()


@pytest.fixture
def tokenize(tmp_path):
    model = write_bpe(tmp_path / "v.gguf", add_bos_token=True)

    def run(*arguments, stdin=b""):
        command = [sys.executable, "-m", "ntx_gds", "tokenize", "-m", model, *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, check=True).stdout

    return run


def test_a_file_is_byte_exact(tokenize, tmp_path):
    (tmp_path / "text").write_bytes(AWKWARD)
    assert json.loads(tokenize("-f", tmp_path / "text", "--json")) == {"tokens": [BOS, *AWKWARD]}


def test_stdin_with_special_tokens(tokenize):
    output = tokenize("--no-bos", "--json", stdin=AWKWARD + b"<|im_end|>")
    assert json.loads(output) == {"tokens": [*AWKWARD, IM_END]}


def test_the_listing_spells_out_control_characters(tokenize):
    words = tokenize("-p", "\x1bé").split()
    assert b" ".join(words) == rb"256 <s> 27 '\x1b' 195 b'\xc3' 169 b'\xa9'"

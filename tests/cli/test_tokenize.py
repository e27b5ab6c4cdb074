"""Tests `tokenize`, and how commands read their text."""

import io
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ntx_gds.cli import text_input
from ntx_gds.cli.text_input import read_text
from ntx_gds.errors import NtxError
from tests.support.vocabularies import BOS, IM_END, write_bpe

AWKWARD = b"\xef\xbb\xbf x\r\n\\n\xff\0\n"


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


def test_an_empty_prompt_is_a_prompt():
    assert read_text("", None) == ""


def test_both_sources(tmp_path):
    with pytest.raises(NtxError, match="both -p and -f"):
        read_text("", tmp_path)


@pytest.mark.parametrize("name", ["absent", "."])
def test_an_unreadable_file(tmp_path, name):
    with pytest.raises(NtxError, match=f"cannot read {tmp_path}"):
        read_text(None, tmp_path / name)


@pytest.mark.parametrize("stdin", [None, SimpleNamespace(isatty=lambda: True)])
def test_a_terminal_or_closed_stdin(monkeypatch, stdin):
    monkeypatch.setattr(sys, "stdin", stdin)
    with pytest.raises(NtxError, match="no text"):
        read_text(None, None)


def test_the_size_limit(monkeypatch):
    too_long = io.BytesIO(bytes(text_input.MAX_TEXT_BYTES + 1))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(too_long))
    with pytest.raises(NtxError, match="16 MiB"):
        read_text(None, None)

"""Tests incremental decoding and stop strings."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.errors import NtxError
from ntx_gds.tokenizer.detokenizer import Detokenizer
from tests.support.vocabularies import load, write_spm


def stream(pieces, stops):
    """Returns the text of each push and of `finish`, and whether a stop string matched."""
    tokenizer = SimpleNamespace(piece=lambda token: pieces[token])
    detokenizer = Detokenizer(tokenizer, stops)
    texts = [detokenizer.push(token) for token in range(len(pieces))]
    texts.append(detokenizer.finish())
    return texts, detokenizer.stop_string is not None


def test_an_emoji_over_four_byte_tokens(tmp_path):
    tokenizer = load(write_spm(tmp_path / "v.gguf", {}, add_space_prefix=False))
    detokenizer = Detokenizer(tokenizer, [])
    tokens = tokenizer.encode("🦙", add_bos=False)
    assert [detokenizer.push(token) for token in tokens] == ["", "", "", "🦙"]


def test_a_stop_inside_a_token():
    assert stream([b"one", b" two. three", b"four"], ["."]) == (["one", " two", "", ""], True)


def test_a_possible_stop_waits_no_longer_than_it_must():
    assert stream([b"aEN", b"d", b"E"], ["END"]) == (["a", "ENd", "", "E"], False)


def test_an_unfinished_character_is_replaced_at_the_end():
    assert stream([b"a\xf0\x9f"], []) == (["a", "\ufffd"], False)


def test_an_empty_stop_is_refused():
    with pytest.raises(NtxError, match="empty"):
        stream([], [""])


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    st.lists(st.lists(st.sampled_from([b"a", b"b", b"\xc3", b"\xa9"]), max_size=4).map(b"".join)),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
def test_streamed_equals_whole(pieces, stops):
    expected = b"".join(pieces).decode(errors="replace")
    matches = []
    for end in range(len(expected) + 1):
        matches += [(end, end - len(stop)) for stop in stops if expected[:end].endswith(stop)]
    if matches:
        _, first_start = min(matches)
        expected = expected[:first_start]

    texts, stopped = stream(pieces, stops)
    assert "".join(texts) == expected
    assert stopped == bool(matches)

"""Tests merging, special tokens and odd input, on small generated vocabularies."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.tokenizer import byte_bpe
from ntx_gds.tokenizer.vocabulary import read_vocabulary
from tests.support.vocabularies import (
    BOS,
    BYTES,
    EOS,
    IM_END,
    distinct_pre_tokenizers,
    load,
    spell,
    write_bpe,
    write_spm,
    write_vocab,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "vocab.gguf"


@pytest.fixture(scope="module", params=["bpe", "spm"])
def any_tokenizer(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("vocab") / "vocab.gguf"
    if request.param == "bpe":
        return load(write_bpe(path, ["a b", "ab ab"]))
    return load(write_spm(path, {"▁": 0, "a": 0, "b": 0, "ab": 1}, add_space_prefix=False))


def token_texts(tokenizer, text, **options):
    return [tokenizer.vocabulary.texts[token] for token in tokenizer.encode(text, **options)]


def bpe_model(path, pre):
    file = open_gguf(write_bpe(path, pre=pre))
    return byte_bpe.ByteBPE(file, read_vocabulary(file, {}))


@pytest.mark.parametrize(("pre", "count"), [("llama-bpe", 1), ("qwen2", len(" Việt".encode()))])
def test_ignore_merges_looks_up_whole_words(path, pre, count):
    tokenizer = load(write_bpe(path, words=[spell(" Việt")], pre=pre))
    assert len(tokenizer.encode(" Việt", add_bos=False)) == count


def test_the_merges_are_built_once_and_not_before_they_are_needed(path, monkeypatch):
    builds = []
    build = byte_bpe._build_bpe

    def slow_build(merges):
        builds.append(merges)
        time.sleep(0.05)
        return build(merges)

    monkeypatch.setattr(byte_bpe, "_build_bpe", slow_build)
    tokenizer = load(write_bpe(path, ["a b"]))
    assert not builds
    with ThreadPoolExecutor(1) as thread:
        thread.submit(tokenizer.prepare)
        assert token_texts(tokenizer, "abc") == ["ab", "c"]
    assert len(builds) == 1


def test_the_first_of_two_equal_merges_counts(path):
    assert token_texts(load(write_bpe(path, ["b c", "a b", "b c"])), "abc") == ["a", "bc"]


@pytest.mark.parametrize(
    ("merges", "tokens", "expected"),
    [
        pytest.param(["a b", "b c"], ["a", "b", "c", "bc"], ["a", "b", "c"], id="missing result"),
        pytest.param(["a b", "ab c"], ["a", "b", "c", "abc"], ["abc"], id="missing part"),
        pytest.param(
            ["ab c"], ["a", "b", "c", "ab", "abc"], ["a", "b", "c"], id="unreachable part"
        ),
        pytest.param(["a b"], ["a", "c", "ab"], ["ab", "c"], id="missing byte that merges"),
        pytest.param(["a c"], ["a", "c", "ac"], ["a", "c"], id="missing byte that is dropped"),
        pytest.param(
            ["", "a", " a", "a b c", "a  b", "b c"],
            ["a", "b", "c", "ab", "bc", "abc"],
            ["a", "bc"],
            id="malformed merges",
        ),
    ],
)
def test_merges_apply_whatever_the_vocabulary_lacks(path, merges, tokens, expected):
    tokenizer = load(write_bpe(path, merges, tokens=tokens, token_type=None))
    assert token_texts(tokenizer, "abc") == expected


def test_tokens_and_merges_may_hold_invalid_utf8(path):
    write_bpe(path, ["a QQ", "a b"])
    path.write_bytes(path.read_bytes().replace(b"QQ", b"\xff\xfe"))
    tokenizer = load(path)
    assert "a\udcff\udcfe" in tokenizer.vocabulary.texts
    assert token_texts(tokenizer, "ab") == ["ab"]


def test_the_last_of_two_equal_tokens_counts(path):
    tokenizer = load(write_bpe(path, tokens=["a", "b", "ab", "ab"], token_type=None))
    assert tokenizer.encode("ab") == [3]


def test_scores_decide_merges_and_bytes_fill_in(path):
    tokenizer = load(write_spm(path, {"▁": 0, "a": 0, "b": 0, "c": 0, "ab": -2, "bc": -1}))
    assert token_texts(tokenizer, "abcé") == ["<s>", "▁", "a", "bc", "<0xC3>", "<0xA9>"]


def test_text_without_tokens_or_byte_tokens_is_refused(path):
    with pytest.raises(NtxError, match="no token for 'é'"):
        load(write_spm(path, {"▁": 0}, byte_tokens=False)).encode("é")


def test_bos_is_added_once(path):
    tokenizer = load(write_bpe(path, add_bos_token=True))
    assert tokenizer.encode("x") == tokenizer.encode("<s>x") == [BOS, ord("x")]
    assert tokenizer.encode("x", add_bos=False) == [ord("x")]
    assert tokenizer.encode("") == [BOS]


def test_the_file_overrides_the_bos_default_of_its_pre_tokenizer(path):
    assert load(write_bpe(path, pre="llama-bpe")).adds_bos
    tokenizer = load(write_bpe(path, pre="llama-bpe", add_bos_token=False))
    assert tokenizer.encode("") == []
    assert tokenizer.encode("", add_bos=True) == [BOS]


def test_a_bos_outside_the_vocabulary_is_none(path):
    tokenizer = load(write_bpe(path, add_bos_token=True, bos_token_id=2**32 - 1))
    assert tokenizer.bos_id is None
    assert tokenizer.encode("x") == [ord("x")]


def test_only_user_defined_tokens_match_without_parse_special(path):
    tokenizer = load(write_bpe(path, user_defined=["<a b>"]))
    assert token_texts(tokenizer, "<s><a b>") == ["<s>", "<a b>"]
    assert token_texts(tokenizer, "<s><a b>", parse_special=False) == ["<", "s", ">", "<a b>"]


def test_merges_never_build_a_control_token(path):
    tokenizer = load(write_spm(path, {"<s": 0, ">": 0}, add_space_prefix=False))
    assert token_texts(tokenizer, "<s>", add_bos=False, parse_special=False) == ["<s", ">"]


def test_stop_ids(path):
    tokenizer = load(write_bpe(path, words=["<|eot_id|>"], eom_token_id=7))
    eot = tokenizer.vocab_size - 1
    assert tokenizer.stop_ids == {EOS, IM_END, eot, 7}
    assert tokenizer.piece(eot) == b""


def test_an_ordinary_closing_s_tag_stops_only_where_the_file_says_so(path):
    qwen = load(write_bpe(path, words=["</s>"]))
    tag = qwen.vocab_size - 1
    assert tag not in qwen.stop_ids
    assert qwen.piece(tag) == b"</s>"
    assert tag in load(write_bpe(path, words=["</s>"], eos_token_id=tag)).stop_ids


def test_the_harmony_end_marker_is_shown_and_does_not_stop(path):
    tokenizer = load(write_bpe(path, words=["<|return|>", "<|call|>", "<|end|>"]))
    (end,) = tokenizer.encode("<|end|>")
    assert end not in tokenizer.stop_ids
    assert tokenizer.piece(end) == b"<|end|>"


def test_glm_stops_where_it_opens_the_next_turn(path):
    turns = ["<|user|>", "<|observation|>"]
    glm = load(write_bpe(path, user_defined=["[gMASK]", *turns]))
    assert glm.stop_ids == {EOS, IM_END, *glm.encode("".join(turns))}
    assert load(write_bpe(path, user_defined=turns)).stop_ids == {EOS, IM_END}


def test_pieces(path):
    tokenizer = load(write_bpe(path, user_defined=["<é>"]))
    assert [tokenizer.piece(token) for token in (BOS, tokenizer.vocab_size, -1)] == [b""] * 3
    assert tokenizer.piece(*tokenizer.encode("<é>")) == "<é>".encode()
    assert b"".join(map(tokenizer.piece, range(256))) == bytes(range(256))


@settings(deadline=None, derandomize=True)
@given(st.binary() | st.text("ab <s>é🦙\r\n\0").map(str.encode))
def test_any_bytes_come_back(any_tokenizer, data):
    tokens = any_tokenizer.encode(data.decode("utf-8", "surrogateescape"), parse_special=False)
    assert b"".join(map(any_tokenizer.piece, tokens)) == data.replace("▁".encode(), b" ")


def test_stray_surrogates_become_replacement_characters(any_tokenizer):
    assert any_tokenizer.encode("a\ud800b\udfff") == any_tokenizer.encode("a\ufffdb\ufffd")


def test_one_very_long_word(any_tokenizer):
    tokens = any_tokenizer.encode("ab" * 50_000)
    assert b"".join(map(any_tokenizer.piece, tokens)) == b"ab" * 50_000


@pytest.mark.parametrize("pre", distinct_pre_tokenizers())
def test_chunking_a_long_text_changes_nothing(path, monkeypatch, pre):
    symbols = "aZ'1.é中א²，。 \n"
    model = bpe_model(path, pre)
    text = "".join(random.Random(0).choices(symbols, k=5000))
    whole = list(model.pre_tokenize(text))
    monkeypatch.setattr(byte_bpe, "_MIN_CHUNK_CHARS", 1)
    assert list(model.pre_tokenize(text)) == whole


def test_a_run_too_long_for_the_regex_engine(path):
    text = " " * 11_000_000 + "x"
    assert "".join(bpe_model(path, "qwen2").pre_tokenize(text)) == text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "klingon"}, "pre-tokenizer 'klingon'"),
        ({"model": "bert"}, "tokenizer model 'bert'"),
        ({"model": None}, "lacks the key tokenizer.ggml.model"),
        ({"tokens": None}, "lacks the key tokenizer.ggml.tokens"),
        ({"tokens": [1, 2]}, "tokens should be a list of strings"),
        ({"tokens": BYTES, "token_type": [1, 1]}, "token_type has 2 entries for 256 tokens"),
        ({"merges": ()}, "lacks the key tokenizer.ggml.merges"),
        ({"eos_token_id": "two"}, "eos_token_id should be an integer"),
    ],
)
def test_bad_vocabularies(path, keys, message):
    with pytest.raises(NtxError, match=message) as caught:
        load(write_bpe(path, **keys))
    assert str(path) in str(caught.value)


def test_gemma_4_stops_before_a_result_but_not_at_an_html_tag(tmp_path):
    words = ["<eos>", "<turn|>", "<|tool_response>", "</s>"]
    keys = {"model": "gemma4", "tokens": ["a", *words], "merges": ["a a"], "eos_token_id": 1}
    tokenizer = load(write_vocab(tmp_path / "v.gguf", keys))
    assert tokenizer.stop_ids == {1, 2, 3}
    assert tokenizer.piece(4) == b"</s>"

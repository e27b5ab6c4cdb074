"""Compares `tokenizer.ggml.normalizer.*` with the normalizers of the tokenizers library."""

import random

import pytest
from tokenizers import normalizers

from ntx_gds.errors import NtxError
from ntx_gds.tokenizer.special_tokens import SpecialBreaker
from tests.support.vocabularies import BYTES, CONTROL, IM_END, load, write_bpe, write_spm

STEPS = {
    "nfc": [normalizers.NFC()],
    "lowercase": [normalizers.Lowercase()],
    "strip_accents": [normalizers.NFD(), normalizers.StripAccents()],
    "nfc lowercase": [normalizers.NFC(), normalizers.Lowercase()],
}
# These compose, reorder, decompose or change their length in one of the steps.
SYMBOLS = "aeEJ<= \n\u0301\u0323\u030c\u0338\u212b\u1112\u1161\u11ab\u304b\u3099\u0958\uf900中Σİé"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "vocab.gguf"


def write_any(path, model, **keys):
    if model == "bpe":
        return write_bpe(path, **keys)
    return write_spm(path, {"▁": 0, "é": 0, "e": 0}, **keys)


def flags(names):
    return {f"normalizer.{name}": True for name in names.split()}


@pytest.mark.parametrize("model", ["bpe", "spm"])
@pytest.mark.parametrize("names", STEPS)
def test_text_is_normalized_as_by_the_models_own_tokenizer(tmp_path, model, names):
    tokenizer = load(write_any(tmp_path / "with.gguf", model, **flags(names)))
    plain = load(write_any(tmp_path / "without.gguf", model))
    rng = random.Random(0)
    for length in [*range(30), 30_000]:
        text = "".join(rng.choices(SYMBOLS, k=length))
        expected = normalizers.Sequence(STEPS[names]).normalize_str(text)
        assert tokenizer.encode(text) == plain.encode(expected)


@pytest.mark.parametrize("value", [False, None])
def test_without_the_key_text_stays_as_it_is(path, value):
    tokenizer = load(write_bpe(path, **{"normalizer.nfc": value}))
    assert bytes(tokenizer.encode("e\u0301")) == "e\u0301".encode()


def test_invalid_bytes_pass_through(path):
    tokenizer = load(write_bpe(path, **flags("nfc")))
    tokens = tokenizer.encode("e\u0301\udcff\u0301e\u0301")
    assert bytes(tokens) == "é".encode() + b"\xff" + "\u0301é".encode()


@pytest.mark.parametrize(
    ("names", "text"),
    [("nfc", "<|\u212a|>"), ("lowercase", "<|IM_END|>"), ("strip_accents", "<|im_énd|>")],
)
def test_normalizing_never_forms_a_control_token(path, names, text):
    tokens = [*BYTES, *CONTROL, "<|K|>"]
    types = [1] * 256 + [3] * 5
    tokenizer = load(write_bpe(path, tokens=tokens, token_type=types, **flags(names)))
    normal_text = normalizers.Sequence(STEPS[names]).normalize_str(text)
    assert normal_text in tokenizer.specials.control
    assert bytes(tokenizer.encode(text)) == normal_text.encode()


def test_normalizing_leaves_the_templates_tokens_and_the_users_escapes(path):
    tokenizer = load(write_bpe(path, **flags("nfc")))
    assert tokenizer.encode("<|im_end|>\u0338") == [IM_END, *"\u0338".encode()]
    message = SpecialBreaker(tokenizer.specials.control).break_whole("<|im_end|>e\u0301")
    assert bytes(tokenizer.encode_with_breaks(message)) == "<|im_end|>é".encode()


def test_a_prepend_scheme_is_refused_where_llama_cpp_applies_it(path):
    key = "metaspace.prepend_scheme"
    with pytest.raises(NtxError, match=f"tokenizer.ggml.{key} to 'first'"):
        load(write_bpe(path, **{key: "first"}))
    assert load(write_bpe(path, **{key: "never"})).encode("x") == [ord("x")]
    assert len(load(write_any(path, "spm", **{key: "first"})).encode("e")) == 3

"""Checks that a limit never changes a prompt that fits, and bounds the work on one that cannot."""

import base64
import random
import re
import sys
import unicodedata
from collections import Counter
from itertools import product

import pytest
from tokenizers import normalizers

from ntx_gds.tokenizer import byte_bpe, context_limit, long_words, lower_bound, sentencepiece
from ntx_gds.tokenizer import tokenizer as tokenizer_module
from ntx_gds.tokenizer.context_limit import ContextLimit, PromptTooLongError
from ntx_gds.tokenizer.special_tokens import BREAK, SpecialBreaker
from tests.support.vocabularies import (
    BYTES,
    CONTROL,
    distinct_pre_tokenizers,
    load,
    shared_vocab,
    spell,
    without_text_cache,
    write_bpe,
    write_gemma4,
    write_spm,
)

# Some of these shrink under a normalizer: to one code point from two, three or four, or to none.
ATOMS = [
    *"ab \n\t▁中1.\x04\udce2",
    *("aaaaaaaa", "abab", " " * 40, "ABAB", "</s>", "<|im_end|>", f"<{BREAK}/s>"),
    *("e\u0301", "\u0301" * 9, "\u0323", "\u1100\u1161\u11a8", "\u03b1\u0314\u0342\u0345"),
]


def random_merges(rng, alphabet, count=60):
    """Returns pairs of symbols, in an order that need not be the one in which they can form."""
    symbols = list(alphabet)
    pairs = []
    for _ in range(count):
        left, right = rng.choices(symbols, k=2)
        pairs.append((left, right))
        symbols.append(left + right)
    for char in alphabet:
        pairs += [(char * length, char * length) for length in (1, 2, 4, 8)]
    rng.shuffle(pairs)
    return pairs


def random_tokenizer(path, kind, rng):
    family, _, quirk = kind.partition(" ")
    keys = {}
    if quirk in ("nfc", "strip_accents", "lowercase"):
        keys[f"normalizer.{quirk}"] = True
    if family == "spm":
        merged = [left + right for left, right in random_merges(rng, "ab▁中é각")]
        scores = {text: rng.randrange(9) for text in [*"ab▁中é각", *merged]}
        tokenizer = load(write_spm(path, scores, **keys))
    elif family == "gemma4":
        merges = [" ".join(pair) for pair in random_merges(rng, "ab▁中\n")]
        tokenizer = load(write_gemma4(path, merges, "ab▁中\n", ["\n" * 7], **keys))
    else:
        merges = [" ".join(pair) for pair in random_merges(rng, spell("ab \né"))]
        if quirk == "missing_byte":
            merged = dict.fromkeys(merge.replace(" ", "") for merge in merges)
            keys["tokens"] = [*BYTES[:4], "unused", *BYTES[5:], *CONTROL, *merged]
            keys["token_type"] = [1] * 256 + [3] * len(CONTROL) + [1] * len(merged)
        words = [spell("각" * 5), spell("é" * 20)]
        tokenizer = load(write_bpe(path, merges, words, pre="llama-bpe", **keys))
    if quirk == "rstrip":  # Phi-3's tokens swallow the white space after them.
        tokenizer.specials._rstrip_tokens = frozenset({"</s>"})
    return tokenizer


def random_text(rng):
    atoms = rng.sample(ATOMS, rng.randint(1, 5))
    runs = [rng.choice(atoms) * rng.choice([1, 1, 2, 7, 90]) for _ in range(rng.randint(1, 20))]
    return "".join(runs)


def use_tiny_steps(patch, rng):
    """Makes every text long, so that it is bounded and cut in many places."""
    patch.setattr(tokenizer_module, "_MIN_BOUNDED_CHARS", 0)
    patch.setattr(tokenizer_module, "_BATCH_WORDS", 2)
    patch.setattr(context_limit, "_EXTRA_COUNTED_TOKENS", -1)
    patch.setattr(lower_bound, "_BLOCK_CHARS", rng.choice([1, 13, 200]))
    patch.setattr(lower_bound, "_SEARCH_CHARS", 5)
    patch.setattr(lower_bound, "_MIN_BLOCK_BYTES", 7)
    patch.setattr(long_words, "_MAX_SHORT_CHARS", 0)
    patch.setattr(long_words, "_WINDOW_CHARS", rng.choice([1, 5, 33]))


def assert_limit_is_exact(tokenizer, text, rng):
    tokenizer = without_text_cache(tokenizer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_words, "_MAX_SHORT_CHARS", sys.maxsize)
        patch.setattr(lower_bound, "_BLOCK_CHARS", sys.maxsize)
        whole = tokenizer.encode_with_breaks(text)
        use_tiny_steps(patch, rng)
        assert tokenizer.encode_with_breaks(text, ContextLimit(len(whole) + 1)) == whole
        with pytest.raises(PromptTooLongError):
            tokenizer.encode_with_breaks(text, ContextLimit(len(whole)))


QUIRKS = ["", "nfc", "strip_accents", "lowercase", "rstrip"]
KINDS = [*map(" ".join, product(["bpe", "spm"], QUIRKS)), "bpe missing_byte", "gemma4"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_that_just_fits_gets_the_ids_of_whole_tokenization(tmp_path, kind):
    rng = random.Random(kind)
    for index in range(3):
        tokenizer = random_tokenizer(tmp_path / f"{index}.gguf", kind, rng)
        for _ in range(20):
            assert_limit_is_exact(tokenizer, random_text(rng), rng)


@pytest.mark.parametrize(
    ("kind", "filler"),
    [("bpe missing_byte", "\x04"), ("bpe rstrip", "\t"), ("spm strip_accents", "\u0301")],
)
def test_text_that_becomes_no_token_does_not_count(tmp_path, kind, filler):
    tokenizer = random_tokenizer(tmp_path / "v.gguf", kind, random.Random(0))
    text = "</s>" + filler * 200_000 + "x"
    assert tokenizer.encode(text, limit=ContextLimit(8)) == tokenizer.encode("</s>x")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "refact"])
def test_the_same_with_real_vocabularies(name):
    tokenizer = load(shared_vocab(name))
    rng = random.Random(name)
    longest_first = sorted(range(tokenizer.vocab_size), key=lambda id: -len(tokenizer.piece(id)))
    for _ in range(40):
        assert_limit_is_exact(tokenizer, random_text(rng), rng)
        # The bound comes closest on a text of the longest tokens.
        pieces = map(tokenizer.piece, rng.choices(longest_first[:300], k=20))
        assert_limit_is_exact(tokenizer, b"".join(pieces).decode(errors="replace"), rng)


def test_no_block_starts_with_a_character_that_nfc_joins_or_moves():
    nfc = normalizers.NFC()
    joined = set()
    for code in range(0x20000):
        char = chr(code)
        if unicodedata.category(char) != "Cs":
            decomposed = normalizers.NFD().normalize_str(char)
            if nfc.normalize_str(decomposed) == char:
                joined.update(decomposed[1:])
            if unicodedata.combining(decomposed[0]):
                joined.add(char)
    assert "\u11a8" in joined
    assert all(map(lower_bound._may_combine, joined))


@pytest.mark.parametrize("pre", distinct_pre_tokenizers())
def test_splitting_without_the_gil_gives_the_same_words(tmp_path, monkeypatch, pre):
    model = load(write_bpe(tmp_path / "v.gguf", pre=pre))._model
    text = "".join(random.Random(0).choices("aZ'1.é中א²，🦙\udc80\u0301 \n\0", k=2000))
    words = list(model.pre_tokenize(text))
    monkeypatch.setattr(byte_bpe, "_MAX_GIL_CHUNK_CHARS", 0)
    assert list(model.pre_tokenize(text)) == words


def test_no_special_token_survives_breaking():
    rng = random.Random(0)
    for _ in range(300):
        specials = frozenset("".join(rng.choices("<a>", k=rng.randint(2, 4))) for _ in range(4))
        text = "".join(rng.choices("<a>", k=30))
        broken = SpecialBreaker(specials).break_whole(text)
        assert broken.replace(BREAK, "") == text
        assert not any(special in broken for special in specials)


HUGE_TEXTS = {
    "base64": base64.b64encode(random.Random(0).randbytes(30_000)).decode(),
    "one word": "ab",
    "spaces": " ",
    "white space": " \n\t ",
    "CJK": "中文",
    "decomposed": "e\u0301",
    "source code": "def f(a, b):\n    return a + b\n",
    "special tokens": "</s>",
    "small messages": "</s>user\nHello, this is one of very many messages.",
}


@pytest.fixture
def work(monkeypatch):
    """Counts the characters that each costly step is given."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counting(self, text):
            counts[name] += len(text)
            return original(self, text)

        monkeypatch.setattr(owner, name, counting)

    count(tokenizer_module.Normalizer, "normalize")
    for model in (byte_bpe.ByteBPE, sentencepiece.SentencePiece):
        count(model, "pre_tokenize")
    return counts


@pytest.mark.parametrize("kind", ["bpe nfc", "spm"])
@pytest.mark.parametrize("name", HUGE_TEXTS)
def test_the_work_on_a_huge_text_depends_only_on_the_context(tmp_path, work, kind, name):
    tokenizer = random_tokenizer(tmp_path / "v.gguf", kind, random.Random(0))
    unit = HUGE_TEXTS[name]
    work_by_size = []
    for size in (2_000_000, 4_000_000):
        work.clear()
        with pytest.raises(PromptTooLongError, match="has at least"):
            tokenizer.encode(unit * (size // len(unit)), limit=ContextLimit(4096))
        work_by_size.append(work.total())
        assert work["pre_tokenize"] == 0
    assert work_by_size[0] == work_by_size[1]


def test_a_near_miss_is_told_its_length(tmp_path):
    tokenizer = load(write_bpe(tmp_path / "v.gguf"))
    with pytest.raises(PromptTooLongError, match=r"has 5000 tokens.*Raise -c above 5000"):
        tokenizer.encode("x" * 5000, limit=ContextLimit(4096))


def test_the_advised_context_holds_the_prompt_and_as_much_of_the_answer_as_the_model_can():
    rng = random.Random(0)
    for _ in range(500):
        trained = rng.randrange(2, 20_000)
        context = rng.randrange(1, trained + 1)
        prompt_tokens = rng.randrange(context, 2 * trained)
        answer_tokens = rng.randrange(1, 5000)
        limit = ContextLimit(context, trained=trained).for_answer(answer_tokens)
        with pytest.raises(PromptTooLongError) as raised:
            limit.check(prompt_tokens)

        advice = raised.value.advice
        advised = int(re.search(r"fits with -c (\d+)", advice)[1])
        if prompt_tokens < trained:
            assert min(prompt_tokens + answer_tokens, trained) <= advised <= trained
            assert "trained" not in advice
        else:
            assert advised >= prompt_tokens + answer_tokens
            assert f"trained on only {trained} tokens" in advice

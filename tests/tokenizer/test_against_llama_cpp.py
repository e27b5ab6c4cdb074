import random
from itertools import product

import pytest

from tests.support.oracles import llama_tokenize
from tests.support.vocabularies import (
    BYTES,
    ONE_NAME_PER_RULE,
    load,
    shared_vocab,
    spell,
    write_bpe,
    write_spm,
)

ATOMS = [
    *"aeZQ'.,!?/$+<|>^~`_-([)0179éÜßяЖאก中あ한²½٣。！“…€🦙々𠀀",
    *" \t\r\n\x0b\x1c\x85\xa0\u2003\u2028\u3000\u200b\u0301\u093e\x00",
    *(
        " ",
        " ",
        "  ",
        "    ",
        "\n\n",
        "\r\n",
        " \n",
        "'s",
        "'S",
        "'ll",
        "'Re",
        "'ſ",
        "12345",
        "Hello",
        "abc",
        "<x>",
    ),
]
# Build 9222 gets these wrong. Later ones, and we, agree with the models' own tokenizers.
MARKS = ("\u0301", "\u093e")
FIXED_SINCE = {"deepseek-v3": ("~",), "tekken": MARKS, "gpt-4o": MARKS, "glm4": ("Hello",)}


def random_text(seed, atoms, count=4000):
    return "".join(random.Random(seed).choices(atoms, k=count))


def assert_same(path, text, *flags, **options):
    tokenizer = load(path)
    ours, theirs = tokenizer.encode(text, **options), llama_tokenize(path, text, *flags)
    at = next(
        (at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours)
    )
    around = slice(max(0, at - 4), at + 6)
    assert [tokenizer.piece(t) for t in ours[around]] == [
        tokenizer.piece(t) for t in theirs[around]
    ]
    assert ours == theirs


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "refact"])
def test_recorded_cases(name):
    path = shared_vocab(name)
    texts = (
        path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    )
    expected = [
        [int(token) for token in line.split()] for line in path.with_suffix(".gguf.out").open()
    ]
    tokenizer = load(path)
    assert texts
    assert [
        tokenizer.encode(text, add_bos=False, parse_special=False) for text in texts
    ] == expected


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "refact"])
def test_random_text_on_real_vocabularies(name):
    assert_same(
        shared_vocab(name),
        "a" + random_text(1, [*ATOMS, "<s>", "</s>", "<|endoftext|>", " the", "ing"]),
    )


@pytest.mark.parametrize("name", ONE_NAME_PER_RULE)
def test_word_rules(tmp_path, name):
    """Any two bytes merge, so a word that ends in the wrong place changes the ids."""
    alphabet = [BYTES[byte] for byte in sorted(set("".join(ATOMS).encode()))]
    merges = [f"{left} {right}" for left, right in product(alphabet, repeat=2)]
    random.Random(2).shuffle(merges)
    path = write_bpe(tmp_path / "v.gguf", merges, [spell("Hello")], ["<x>"], pre=name)
    atoms = [atom for atom in ATOMS if atom not in FIXED_SINCE.get(name, ())]
    assert_same(path, "a" + random_text(3, [*atoms, "<|im_end|>"]))


@pytest.mark.parametrize(
    ("name", "word"),
    [("deepseek-v3", "$~"), ("tekken", "e\u0301e"), ("gpt-4o", "e\u0301e"), ("glm4", "Hello")],
)
def test_words_that_older_builds_cut(tmp_path, name, word):
    spelled = spell(word)
    merges = (
        [f"{spelled[:at]} {spelled[at]}" for at in range(1, len(spelled))]
        if name != "glm4"
        else ["a b"]
    )
    tokenizer = load(write_bpe(tmp_path / "v.gguf", merges, [spelled], pre=name))
    assert [tokenizer.piece(token) for token in tokenizer.encode(word, add_bos=False)] == [
        word.encode()
    ]


@pytest.mark.parametrize("parse_special", [True, False])
@pytest.mark.parametrize("prefix", [True, False])
def test_scores_with_ties_and_tokens_that_span_words(tmp_path, prefix, parse_special):
    rng = random.Random(4)
    texts = ["".join(chars) for size in range(1, 5) for chars in product("▁abé", repeat=size)]
    scores = {text: rng.randrange(8) for text in texts if "a▁" not in text and rng.random() < 0.6}
    path = write_spm(tmp_path / "v.gguf", scores, add_space_prefix=prefix)
    flags = [] if parse_special else ["--no-parse-special"]
    text = "a" + random_text(5, [*"   aaabbbéé▁\n🦙", "</s>", "<unk>"])
    assert_same(path, text, *flags, parse_special=parse_special)


def test_overlapping_special_tokens(tmp_path):
    path = write_bpe(tmp_path / "v.gguf", user_defined=["ab", "bca", "cccc"], merges=["b b"])
    assert_same(path, random_text(6, "abc", 1000))

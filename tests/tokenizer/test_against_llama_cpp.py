"""Compares the tokenizer's ids with llama.cpp's, on real and on generated vocabularies."""

import os
import random
from itertools import product

import pytest

from ntx_gds.chat.format import TextPrompt
from ntx_gds.protocol.prompt.encoder import PromptEncoder
from ntx_gds.tokenizer.context_limit import ContextLimit
from tests.support.oracles import llama_tokenize
from tests.support.vocabularies import (
    BYTES,
    distinct_pre_tokenizers,
    load,
    shared_vocab,
    spell,
    write_bpe,
    write_gemma4,
    write_spm,
)

pytestmark = pytest.mark.slow

# Random texts are made of these.
ATOMS = [
    *"aeZQ'.,!?/$+<|>^~`_-([)0179éÜßяЖאก中あ한²½٣。！“…€🦙々𠀀",
    *" \t\r\n\x0b\x1c\x85\xa0\u2003\u2028\u3000\u200b\u0301\u093e\x00",
    *(" ", " ", "  ", "    ", "\n\n", "\r\n", " \n"),
    *("'s", "'S", "'ll", "'Re", "'ſ"),
    *("12345", "Hello", "abc", "<x>"),
]
MARKS = ("\u0301", "\u093e")
# llama.cpp's build 9222 gets these wrong. Later builds agree with the models' own tokenizers.
FIXED_SINCE = {"deepseek-v3": ("~",), "tekken": MARKS, "gpt-4o": MARKS, "glm4": ("Hello",)}


def random_text(seed, atoms, count=4000):
    return "".join(random.Random(seed).choices(atoms, k=count))


def assert_same(path, text, *flags, **options):
    tokenizer = load(path)
    ours = tokenizer.encode(text, **options)
    theirs = llama_tokenize(path, text, *flags)
    # The pieces around the first difference make a more useful failure than thousands of ids.
    first_difference = len(os.path.commonprefix([ours, theirs]))
    around = slice(max(0, first_difference - 4), first_difference + 6)
    our_pieces = [tokenizer.piece(token) for token in ours[around]]
    their_pieces = [tokenizer.piece(token) for token in theirs[around]]
    assert our_pieces == their_pieces
    assert ours == theirs


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "refact"])
def test_recorded_cases(name):
    path = shared_vocab(name)
    inputs = path.with_suffix(".gguf.inp").read_bytes().decode()
    texts = inputs.split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    expected = [list(map(int, line.split())) for line in lines]
    assert texts

    tokenizer = load(path)
    encoded = [tokenizer.encode(text, add_bos=False, parse_special=False) for text in texts]
    assert encoded == expected


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "refact"])
def test_random_text_on_real_vocabularies(name):
    atoms = [*ATOMS, "<s>", "</s>", "<|endoftext|>", " the", "ing"]
    assert_same(shared_vocab(name), "a" + random_text(1, atoms))


@pytest.mark.parametrize("name", distinct_pre_tokenizers())
def test_pre_tokenizers(tmp_path, name):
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
    if name == "glm4":
        merges = ["a b"]  # The word must be found whole, without merges.
    else:
        merges = [f"{spelled[:end]} {spelled[end]}" for end in range(1, len(spelled))]
    tokenizer = load(write_bpe(tmp_path / "v.gguf", merges, [spelled], pre=name))
    tokens = tokenizer.encode(word, add_bos=False)
    assert [tokenizer.piece(token) for token in tokens] == [word.encode()]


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


def test_gemma_4_merges_by_rank_within_lines(tmp_path):
    """No merge makes a run of three line breaks, and none may join one to a letter."""
    rng = random.Random(7)
    symbols = ["".join(chars) for size in (1, 2) for chars in product("▁abé\n", repeat=size)]
    pairs = [f"{left} {right}" for left, right in product(symbols, repeat=2)]
    merges = [pair for pair in pairs if "a▁" not in pair.replace(" ", "") and rng.random() < 0.5]
    merges = [merge for merge in merges if merge.replace(" ", "") != "\n\n\n"]
    rng.shuffle(merges)
    path = write_gemma4(tmp_path / "v.gguf", merges, "▁abé\n", ["\n\n\n"], add_bos_token=False)
    assert_same(path, "a" + random_text(8, [*"   aaabbbéé▁\n\n🦙", "\n\n\n", "</s>", "<unk>"]))


def test_overlapping_special_tokens(tmp_path):
    path = write_bpe(tmp_path / "v.gguf", user_defined=["ab", "bca", "cccc"], merges=["b b"])
    assert_same(path, random_text(6, "abc", 1000))


@pytest.mark.parametrize("family", ["bpe", "spm"])
def test_a_raw_prompt_gets_the_eos_that_the_file_asks_for(tmp_path, family):
    path = tmp_path / "vocab.gguf"
    if family == "bpe":
        # llama-tokenize adds no special token at all unless the file asks for a BOS.
        write_bpe(path, add_bos_token=True, add_eos_token=True)
    else:
        write_spm(path, {"▁": 0, "a": -1}, add_eos_token=True)
    tokenizer = load(path)
    expected = llama_tokenize(path, "a a")
    assert TextPrompt.raw(tokenizer, "a a", ContextLimit(64)).tokens == expected
    assert PromptEncoder(tokenizer, ContextLimit(64)).encode_completion("a a") == expected
    assert PromptEncoder(tokenizer, ContextLimit(64)).encode_chat("a a") == expected[:-1]

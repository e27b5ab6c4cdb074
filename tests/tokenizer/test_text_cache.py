"""Checks that the cache of encoded texts saves work, stays bounded and never changes an id."""

import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from ntx_gds.tokenizer.byte_bpe import ByteBPE
from ntx_gds.tokenizer.context_limit import ContextLimit, PromptTooLongError
from ntx_gds.tokenizer.text_cache import TextCache
from ntx_gds.yield_points import yield_hook
from tests.support.vocabularies import load, without_text_cache, write_bpe
from tests.tokenizer.test_context_limit import KINDS, random_text, random_tokenizer, use_tiny_steps

SMALL_CACHE_BYTES = 8000


@pytest.fixture
def tokenizer(tmp_path):
    return load(write_bpe(tmp_path / "v.gguf"))


@pytest.fixture
def encoded_texts(monkeypatch):
    """Lists the texts that are split into words, which a cached text is not."""
    texts = []
    pre_tokenize = ByteBPE.pre_tokenize

    def recording(self, text):
        texts.append(text)
        return pre_tokenize(self, text)

    monkeypatch.setattr(ByteBPE, "pre_tokenize", recording)
    return texts


def random_prompts(rng, count):
    """Returns prompts that are made of the same few messages, in any order."""
    messages = [random_text(rng) for _ in range(6)]
    return ["</s>".join(rng.choices(messages, k=rng.randint(1, 4))) for _ in range(count)]


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_refusals_are_those_without_the_cache(tmp_path, monkeypatch, kind):
    rng = random.Random(kind)
    cached = random_tokenizer(tmp_path / "v.gguf", kind, rng)
    if rng.random() < 0.5:
        cached._text_cache = TextCache(SMALL_CACHE_BYTES)
    uncached = without_text_cache(cached)
    prompts = random_prompts(rng, 12)
    for prompt in prompts:
        for parse_special in (False, True):
            expected = uncached.encode(prompt, parse_special=parse_special)
            assert cached.encode(prompt, parse_special=parse_special) == expected

    expected_ids = [uncached.encode_with_breaks(prompt) for prompt in prompts]
    use_tiny_steps(monkeypatch, rng)
    for prompt, expected in zip(prompts, expected_ids, strict=True):
        with pytest.raises(PromptTooLongError):
            cached.encode_with_breaks(prompt, ContextLimit(rng.randint(0, len(expected))))
        assert cached.encode_with_breaks(prompt, ContextLimit(len(expected) + 1)) == expected
        with pytest.raises(PromptTooLongError):
            cached.encode_with_breaks(prompt, ContextLimit(len(expected)))


def test_a_turn_encodes_only_its_new_messages(tokenizer, encoded_texts):
    history = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
    tokenizer.encode_with_breaks(history)
    encoded_texts.clear()
    tokenizer.encode_with_breaks(history + "<|im_start|>user\nGo on<|im_end|>\n")
    assert encoded_texts == ["user\nGo on"]


def test_changing_a_result_does_not_change_the_next(tokenizer):
    token_ids = tokenizer.encode("abc")
    expected = token_ids.copy()
    token_ids.clear()
    assert tokenizer.encode("abc") == expected


def test_a_text_that_was_abandoned_halfway_is_not_kept(tokenizer, encoded_texts):
    text = "one two " * 1000

    def abandon_once_begun():
        if encoded_texts:
            raise TimeoutError

    with yield_hook(abandon_once_begun), pytest.raises(TimeoutError):
        tokenizer.encode_with_breaks(text)
    assert tokenizer.encode(text) == without_text_cache(tokenizer).encode(text)


def test_cached_text_counts_towards_an_early_refusal(tokenizer, encoded_texts):
    message = "x" * 4000 + "</s>"
    tokenizer.encode(message)
    encoded_texts.clear()
    with pytest.raises(PromptTooLongError, match="has at least 1[0-9]{4} tokens"):
        tokenizer.encode(message * 1000 + "new", limit=ContextLimit(4096))
    assert not encoded_texts


def test_threads_share_a_cache_that_keeps_evicting(tokenizer):
    tokenizer._text_cache = TextCache(SMALL_CACHE_BYTES)
    prompts = random_prompts(random.Random(0), 100)
    expected = list(map(without_text_cache(tokenizer).encode, prompts))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer.encode, prompts)) == expected


def test_the_least_recently_used_text_goes_first():
    cache = TextCache(SMALL_CACHE_BYTES)
    cache.put("used", (1,))
    cache.put("unused", (2,))
    for number in range(100):
        cache.put(str(number), (3,))
        assert cache.get("used") == (1,)
    assert cache.get("unused") is None


def test_a_huge_text_evicts_nothing():
    cache = TextCache(SMALL_CACHE_BYTES)
    cache.put("small", (1,))
    cache.put("x" * SMALL_CACHE_BYTES, (2,))
    assert cache.get("small") == (1,)


@pytest.mark.parametrize("text", ["", "x" * 500, "🦙" * 500], ids=["short", "long", "wide"])
def test_the_memory_stays_within_the_bound(text):
    max_bytes = 200_000
    tracemalloc.start()
    try:
        cache = TextCache(max_bytes)
        for number in range(3000):
            cache.put(f"{text}{number}", (1,) * (1 + len(text) // 4))
        used_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert max_bytes / 2 < used_bytes <= max_bytes

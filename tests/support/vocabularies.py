"""Writes small vocabularies as real GGUF files."""

import copy
from pathlib import Path

import gguf
import pytest
from gguf import TokenType

from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from ntx_gds.tokenizer.text_cache import TextCache
from ntx_gds.tokenizer.tokenizer import load_tokenizer

SHARED = Path(__file__).parents[3] / "shared" / "vocab"
BYTES = [gguf.vocab.bytes_to_unicode()[byte] for byte in range(256)]
CONTROL = ("<s>", "</s>", "<|im_start|>", "<|im_end|>")
BOS, EOS, IM_START, IM_END = range(256, 260)  # in a BPE vocabulary; a byte's id is its value


def distinct_pre_tokenizers():
    """Returns the first name of each pre-tokenizer. Its other names behave alike."""
    first_names = {}
    for name, pre_tokenizer in PRE_TOKENIZERS.items():
        first_names.setdefault(pre_tokenizer, name)
    return list(first_names.values())


def shared_vocab(name):
    """Returns the path of one of llama.cpp's test vocabularies, or skips the test."""
    path = SHARED / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip(f"llama.cpp's tokenizer test files are not in {SHARED}")
    return path


def spell(text):
    """Spells the text in the alphabet of byte-level BPE."""
    return "".join(BYTES[byte] for byte in text.encode())


def load(path):
    return load_tokenizer(open_gguf(path))


def without_text_cache(tokenizer):
    """Returns a tokenizer that encodes every text anew, however often it has seen it."""
    uncached = copy.copy(tokenizer)
    uncached._text_cache = TextCache(max_bytes=0)
    return uncached


def write_vocab(path, keys, template=None):
    """Writes each key with the prefix `tokenizer.ggml.`, unless its value is None."""
    writer = gguf.GGUFWriter(path, "llama")
    add = {
        str: writer.add_string,
        bool: writer.add_bool,
        int: writer.add_uint32,
        list: writer.add_array,
    }
    for key, value in keys.items():
        if value is not None:
            add[type(value)](f"tokenizer.ggml.{key}", value)
    if template is not None:
        writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def write_bpe(path, merges=("a b",), words=(), user_defined=(), template=None, **keys):
    """Writes a byte-level BPE vocabulary. `words` are tokens that no merge produces."""
    merged = [merge.replace(" ", "") for merge in merges]
    normal = list(dict.fromkeys([*merged, *words]))
    groups = [
        (BYTES, TokenType.NORMAL),
        (CONTROL, TokenType.CONTROL),
        (user_defined, TokenType.USER_DEFINED),
        (normal, TokenType.NORMAL),
    ]
    defaults = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [text for texts, _ in groups for text in texts],
        "token_type": [int(token_type) for texts, token_type in groups for _ in texts],
        "merges": list(merges),
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    return write_vocab(path, defaults | keys, template)


def write_gemma4(path, merges, chars, words=(), **keys):
    """Writes a vocabulary for BPE on characters. `words` are tokens that no merge produces."""
    merged = [merge.replace(" ", "") for merge in merges]
    scores = dict.fromkeys([*chars, *merged, *words], 0)
    defaults = {"model": "gemma4", "merges": list(merges), "bos_token_id": 1, "eos_token_id": 2}
    return write_spm(path, scores, **defaults | keys)


def write_spm(path, scores, byte_tokens=True, template=None, **keys):
    """Writes a SentencePiece vocabulary. `scores` maps each ordinary token to its score."""
    fallback = [f"<0x{byte:02X}>" for byte in range(256)] if byte_tokens else []
    unscored = ["<unk>", "<s>", "</s>", *fallback]
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL]
    types += [TokenType.BYTE] * len(fallback)
    types += [TokenType.NORMAL] * len(scores)
    defaults = {
        "model": "llama",
        "tokens": unscored + list(scores),
        "token_type": [int(token_type) for token_type in types],
        "scores": [0.0] * len(unscored) + [float(score) for score in scores.values()],
    }
    return write_vocab(path, defaults | keys, template)

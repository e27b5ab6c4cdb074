"""Keeps an answer within a JSON schema or a grammar, with llguidance."""

import gc
import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ntx_gds.arrays import Array
from ntx_gds.errors import NtxError
from ntx_gds.sampling.grammar_sandbox import CPU_LIMIT_S, survives
from ntx_gds.tokenizer.tokenizer import Tokenizer

MAX_SCHEMA_BYTES = 256 << 10
MAX_SCHEMA_DEPTH = 64
MAX_MASK_S = 0.5  # of CPU time for one token, while every other answer waits
_HARMLESS_CHARS = 4096  # too few for a long chain of references, a long list or a long constant
_KEPT_GRAMMARS = 32
_SPECIAL = b"\xff"  # how llguidance knows a token that is not text
_PREAMBLE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_WHITESPACE = (
    r" |\n[ \t]{0,64}"  # bounded, or a model with nothing to say fills the context with it
)


def json_rule(schema: dict[str, Any], *, lenient: bool = False) -> str:
    """A schema in llguidance's Lark syntax. `lenient` passes over keywords that cannot be enforced."""
    _check_depth(schema, MAX_SCHEMA_DEPTH)
    if (
        size := len(json.dumps(schema, ensure_ascii=False).encode(errors="replace"))
    ) > MAX_SCHEMA_BYTES:
        raise NtxError(
            f"The schema has {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}. Make it smaller."
        )
    return "%json " + json.dumps(
        schema | {"x-guidance": {"whitespace_pattern": _WHITESPACE, "lenient": lenient}}
    )


def _check_depth(value: object, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise NtxError(
                f"The schema nests more than {MAX_SCHEMA_DEPTH} levels deep. Flatten it with $defs."
            )
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels - 1)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """llguidance calls our tokenizer, and a collection of a large heap there would pass for a slow grammar."""
    was_on = gc.isenabled()
    try:
        if was_on:  # else another thread may have paused it, and will resume it
            gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


class Matcher:
    """One answer's place in a grammar: a `Constraint`."""

    def __init__(self, start: LLMatcher, vocab_size: int) -> None:
        self._start, self._vocab_size = start, vocab_size

    def fresh(self) -> "Matcher":
        """Another, at the start."""
        return Matcher(self._start, self._vocab_size)

    def allowed(self) -> Array:
        with _collector_paused():
            matcher, start = self._matcher, time.thread_time()
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            seconds = time.thread_time() - start
        self._check()
        if seconds > MAX_MASK_S:
            raise NtxError(
                f"The schema took more than {MAX_MASK_S} seconds for one token. Simplify it."
            )
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Copied at the first token, so that answers which wait their turn hold no lexer."""
        return self._start.deep_copy()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise NtxError(
                f"The schema could not be followed: {_cause(self._matcher)}. Simplify it."
            )


class Grammars:
    """Each call gives a fresh constraint, and blocks if the grammar is new. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def json_schema(self, schema: dict[str, Any], *, lenient: bool = False) -> Matcher:
        if not isinstance(schema, dict):
            raise NtxError('The schema is not a JSON object. Give one such as {"type": "object"}.')
        return self.lark(f"start: {json_rule(schema, lenient=lenient)}")

    def lark(self, grammar: str) -> Matcher:
        return Matcher(self._compiled(grammar), self._tokenizer.vocab_size)

    def literal(self, text: str) -> str:
        """Lark for a text of our own, in which control tokens stand for themselves."""
        tokenizer = self._tokenizer
        parts = tokenizer.specials.split(text, parse_control=True)
        shown = (
            part if isinstance(part, str) else tokenizer.piece(part).decode() or part
            for part in parts
        )
        return " ".join(
            json.dumps(part) if isinstance(part, str) else f"<[{part}]>" for part in shown
        )

    def _compile(self, grammar: str) -> LLMatcher:
        if len(grammar) > _HARMLESS_CHARS and not survives(grammar):
            raise NtxError(
                f"The schema takes more than {CPU_LIMIT_S} seconds to compile, or its references chain too deeply. "
                "Simplify it."
            )
        with self._lock:
            tokens = self._tokens
        # The defaults stop at an object with 500 optional properties.
        limits = LLParserLimits(
            max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False
        )
        matcher = LLMatcher(
            tokens, LLMatcher.grammar_from_lark(_bounded(grammar)), log_level=0, limits=limits
        )
        if not matcher.is_error():
            matcher.compute_bitmask()  # some grammars fail only here
        if matcher.is_error():
            raise NtxError(
                f"The schema cannot be enforced: {_cause(matcher)}. Change or remove that part."
            )
        return matcher

    @cached_property
    def _tokens(self) -> LLTokenizer:
        if not self._tokenizer.stop_ids:
            raise NtxError(
                "The model has no token that ends an answer, so it cannot follow a schema. Use another."
            )
        return LLTokenizer(
            TokenizerWrapper(_Pieces(self._tokenizer)), eos_token=sorted(self._tokenizer.stop_ids)
        )


class _Pieces:
    """A tokenizer, in the form that llguidance reads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.bos_token_id, self.eos_token_id = tokenizer.bos_id, min(tokenizer.stop_ids)
        self.tokens = [self._piece(token) for token in range(tokenizer.vocab_size)]
        self._byte_ids = {
            piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1
        }

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that a grammar forces. They must spell it exactly, and an exception here would be a panic."""
        for lead in (
            b"",
            b"\n",
        ):  # SentencePiece starts a text with a space, which the line break takes
            tokens = self._encode(lead + data)
            for start in range(3):
                if b"".join(self.tokens[token] for token in tokens[start:]) == data:
                    return tokens[start:]
        return [self._byte_ids[byte] for byte in data if byte in self._byte_ids]

    def _encode(self, data: bytes) -> list[int]:
        try:
            return self._tokenizer.encode(data.decode(), add_bos=False, parse_special=False)
        except NtxError:
            return []

    def _piece(self, token: int) -> bytes:
        piece = self._tokenizer.piece(token)
        is_text = piece and not piece.startswith(_SPECIAL) and token not in self._tokenizer.stop_ids
        return piece if is_text else _SPECIAL + b"<[%d]>" % token


def _bounded(grammar: str) -> str:
    """Where only one text fits, llguidance spells out all of it at each token, to give it the usual tokens.

    A pattern or a large constant can make that take seconds. There, the model picks among the tokens that fit.
    """
    may_force_much = '"pattern' in grammar or len(grammar) > _HARMLESS_CHARS
    return f'%llguidance {{"no_forcing": true}}\n{grammar}' if may_force_much else grammar


def _cause(matcher: LLMatcher) -> str:
    if matcher.get_error().startswith("NoExtension"):
        return "no text fits it"
    lines = matcher.get_error().strip().splitlines()
    cause = _PREAMBLE.sub("", lines[0]).partition(". Enable")[
        0
    ]  # its advice is about options that we do not offer
    return cause[:200].rstrip(".:")

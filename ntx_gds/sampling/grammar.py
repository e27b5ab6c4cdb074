"""Grammars keep an answer within a JSON schema or a Lark grammar, by means of llguidance."""

import gc
import json
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ntx_gds.arrays import Array
from ntx_gds.errors import NtxError
from ntx_gds.sampling.grammar_sandbox import CPU_LIMIT_S, is_safe_to_compile
from ntx_gds.sampling.schemas.closing import close_objects
from ntx_gds.sampling.schemas.keywords import Schema
from ntx_gds.sampling.schemas.mistakes import refuse_mistakes
from ntx_gds.sampling.schemas.wrappers import unwrap
from ntx_gds.sizes import KIB
from ntx_gds.tokenizer.tokenizer import Tokenizer

MAX_SCHEMA_BYTES = 256 * KIB
MAX_SCHEMA_DEPTH = 64
MAX_MASK_S = 0.5  # One token's mask may take so much CPU time, while every other request waits.

# A grammar this short cannot hold a long chain of references, a long list or a long constant.
_MAX_HARMLESS_CHARS = 4096
_MAX_CACHED_GRAMMARS = 32
_MAX_CACHED_RULES = 1024
_MAX_ERROR_CHARS = 200
_ERROR_PREAMBLE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_GBNF_RULE = re.compile("^gbnf_0:", re.IGNORECASE | re.MULTILINE)  # gbnf.py writes this one.
# The separators are regular expressions. Their one space is what chat templates write in tool
# calls, and it mostly shares a token with what follows. Forbidding it makes answers worse.
_COMPACT_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_SPECIAL_TOKEN_PREFIX = b"\xff"  # This tells llguidance that a token is not text.
_MAX_LEADING_TOKENS = 2  # A line break before a text adds up to so many tokens.


def check_schema(given: object) -> Schema:
    """Returns the schema that `given` is or wraps, or raises an error if it cannot be enforced.

    It needs no tokenizer, so a command can call it before it loads a model. It blocks while it
    compiles the schema.
    """
    schema = read_schema(given)
    grammar = f"start: {json_rule(schema)}"
    _check_safe_to_compile(grammar)
    ll_grammar = LLMatcher.grammar_from_lark(grammar)
    error = LLMatcher.validate_grammar(ll_grammar, limits=_parser_limits())
    if error:
        raise _unenforceable_error(error, grammar)
    return schema


def read_schema(given: object) -> Schema:
    """Returns a copy of the schema that `given` is or wraps. It refuses what is no schema."""
    schema = unwrap(json.loads(schema_text(given)))
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise NtxError('The schema is not a JSON object. Give one such as {"type": "object"}.')
    refuse_mistakes(schema)
    return schema


def json_rule(schema: Schema, *, lenient: bool = False) -> str:
    """Returns a JSON schema as a rule in llguidance's Lark syntax.

    The rule allows only the keys that the schema lists, and no layout. With `lenient`, keywords
    that cannot be enforced are ignored.
    """
    return _json_rule_of_text(schema_text(schema), lenient)


@lru_cache(_MAX_CACHED_RULES)
def _json_rule_of_text(text: str, lenient: bool) -> str:
    closed = close_objects(json.loads(text), lenient=lenient)
    options = _COMPACT_JSON | {"lenient": lenient}
    return "%json " + json.dumps(closed | {"x-guidance": options})


def lark_text(rules: Mapping[str, str]) -> str:
    """Returns the text of a grammar whose rules are given by name."""
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def schema_text(schema: object) -> str:
    """Returns a schema as JSON. It refuses one that is too deep or too large, or is not JSON."""
    _check_depth(schema, MAX_SCHEMA_DEPTH)
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise NtxError(
            f"The schema is not JSON: {error}. Give plain values, such as those that a Pydantic "
            "model's model_json_schema() returns."
        ) from None
    num_bytes = len(text.encode(errors="replace"))
    if num_bytes > MAX_SCHEMA_BYTES:
        raise NtxError(
            f"The schema has {num_bytes:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}. "
            "Make it smaller."
        )
    return text


def _check_depth(value: object, levels_left: int) -> None:
    if not isinstance(value, dict | list | tuple):
        return
    if levels_left == 0:
        raise NtxError(
            f"The schema nests more than {MAX_SCHEMA_DEPTH} levels deep. Flatten it with $defs."
        )
    children = value.values() if isinstance(value, dict) else value
    for child in children:
        _check_depth(child, levels_left - 1)


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses the garbage collector.

    llguidance calls our tokenizer, where collecting a large heap would pass for a slow grammar.
    """
    # If the collector is off, another thread may have paused it, and that thread will resume it.
    was_enabled = gc.isenabled()
    try:
        if was_enabled:
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class GrammarMatcher:
    """Tracks one answer's progress through a grammar. It is a `Constraint` for its request."""

    def __init__(
        self, compiled: LLMatcher, vocab_size: int, allows_free_text: bool, noun: str
    ) -> None:
        self.allows_free_text = allows_free_text
        self._compiled = compiled  # Others share this, so it never advances.
        self._vocab_size = vocab_size
        self._noun = noun  # Errors call the grammar this.

    def fresh(self) -> "GrammarMatcher":
        """Returns another matcher, at the start of the same grammar."""
        return GrammarMatcher(self._compiled, self._vocab_size, self.allows_free_text, self._noun)

    def allowed(self) -> Array:
        """Returns a bool for each token id, which tells whether that token may come next."""
        with _gc_paused():
            matcher = self._matcher
            started = time.thread_time()
            bitmask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            cpu_s = time.thread_time() - started
        self._raise_if_failed()
        if cpu_s > MAX_MASK_S:
            raise NtxError(
                f"The {self._noun} took more than {MAX_MASK_S} seconds for one token. Simplify it."
            )
        return np.unpackbits(bitmask, count=self._vocab_size, bitorder="little").view(bool)

    def push(self, token: int) -> None:
        """Advances past a token that was sampled."""
        self._matcher.consume_token(token)
        self._raise_if_failed()

    def accepts(self, token_ids: list[int]) -> bool:
        """Tells whether these tokens are a whole answer. This matcher does not advance."""
        matcher = self._compiled.deep_copy()
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Copies the grammar at the first token, so that waiting requests hold no lexer."""
        return self._compiled.deep_copy()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            cause = _describe_error(self._matcher.get_error())
            raise NtxError(f"The {self._noun} could not be followed: {cause}. Simplify it.")


class GrammarCompiler:
    """Compiles grammars for one tokenizer, and caches the latest. Threads may share one.

    Each call gives a new matcher, and blocks if the grammar is not cached.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokenizer_lock = threading.Lock()
        self._compile_cached = lru_cache(_MAX_CACHED_GRAMMARS)(self._compile)

    def json_schema(self, schema: object) -> GrammarMatcher:
        """Returns a matcher for a JSON schema, which may be in one of OpenAI's wrappers."""
        return self.lark(f"start: {json_rule(read_schema(schema))}")

    def lark(self, grammar: str, *, allows_free_text: bool = False) -> GrammarMatcher:
        """Returns a matcher for a grammar in llguidance's Lark syntax."""
        compiled = self._compile_cached(grammar)
        noun = _noun_for(grammar)
        return GrammarMatcher(compiled, self._tokenizer.vocab_size, allows_free_text, noun)

    def check_lark(self, grammar: str) -> None:
        """Raises an error if a grammar cannot be enforced. It leaves the cache as it is."""
        self._compile(grammar)

    def literal(self, text: str) -> str:
        """Returns Lark that matches a text of our own, whose control tokens match as tokens."""
        # Text that goes on stays one lexeme, since the lexer cannot go back to a shorter one.
        parts: list[str | int] = []
        for part in self._tokenizer.specials.split(text, parse_control=True):
            if isinstance(part, int):
                part = self._tokenizer.piece(part).decode() or part
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(part)
        terms = [json.dumps(part) if isinstance(part, str) else f"<[{part}]>" for part in parts]
        return " ".join(terms)

    def _compile(self, grammar: str) -> LLMatcher:
        _check_safe_to_compile(grammar)
        with self._tokenizer_lock:
            ll_tokenizer = self._ll_tokenizer

        ll_grammar = LLMatcher.grammar_from_lark(_without_slow_forcing(grammar))
        matcher = LLMatcher(ll_tokenizer, ll_grammar, log_level=0, limits=_parser_limits())
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some grammars fail only here.
        if matcher.is_error():
            raise _unenforceable_error(matcher.get_error(), grammar)
        return matcher

    @cached_property
    def _ll_tokenizer(self) -> LLTokenizer:
        stop_ids = self._tokenizer.stop_ids
        if not stop_ids:
            raise NtxError(
                "The model has no token that ends an answer, so it cannot follow a schema or a "
                "grammar. Use another."
            )
        wrapper = TokenizerWrapper(_TokenizerAdapter(self._tokenizer))
        return LLTokenizer(wrapper, eos_token=sorted(stop_ids))


class _TokenizerAdapter:
    """Presents our tokenizer with the attributes and the call that llguidance expects."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.bos_token_id = tokenizer.bos_id
        self.eos_token_id = min(tokenizer.stop_ids)
        self.tokens = [self._token_bytes(token) for token in range(tokenizer.vocab_size)]
        self._token_of_byte: dict[int, int] = {}
        for token, piece in enumerate(self.tokens):
            if len(piece) == 1:
                self._token_of_byte[piece[0]] = token

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes text that a grammar forces.

        The tokens must spell the text exactly. An exception here would be a panic in llguidance.
        """
        # SentencePiece starts a text with a space. A line break in front takes that space instead.
        for lead in (b"", b"\n"):
            tokens = self._encode(lead + text)
            for num_skipped in range(_MAX_LEADING_TOKENS + 1):
                candidate = tokens[num_skipped:]
                if b"".join(self.tokens[token] for token in candidate) == text:
                    return candidate
        return [self._token_of_byte[byte] for byte in text if byte in self._token_of_byte]

    def _encode(self, text: bytes) -> list[int]:
        try:
            return self._tokenizer.encode(text.decode(), add_bos=False, parse_special=False)
        except NtxError:
            return []

    def _token_bytes(self, token: int) -> bytes:
        """Returns a token's text, or a name by which a grammar can match it if it is not text."""
        piece = self._tokenizer.piece(token)
        is_stop_token = token in self._tokenizer.stop_ids
        if not piece or piece.startswith(_SPECIAL_TOKEN_PREFIX) or is_stop_token:
            return _SPECIAL_TOKEN_PREFIX + b"<[%d]>" % token
        return piece


def _check_safe_to_compile(grammar: str) -> None:
    if len(grammar) > _MAX_HARMLESS_CHARS and not is_safe_to_compile(grammar):
        raise NtxError(
            f"The {_noun_for(grammar)} takes more than {CPU_LIMIT_S} seconds to compile, "
            "or its references chain too deeply. Simplify it."
        )


def _parser_limits() -> LLParserLimits:
    # The default limits stop at an object with 500 optional properties.
    return LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)


def _without_slow_forcing(grammar: str) -> str:
    """Turns llguidance's forcing off in a grammar where it may be slow.

    Where only one text fits, llguidance spells out all of it at each token, so as to force its
    usual tokens. A pattern, a GBNF rule or a large constant can make that take seconds. Without
    forcing, the model picks among all the tokens that fit.
    """
    has_pattern = '"pattern' in grammar or _GBNF_RULE.search(grammar)
    if has_pattern or len(grammar) > _MAX_HARMLESS_CHARS:
        return '%llguidance {"no_forcing": true}\n' + grammar
    return grammar


def _noun_for(grammar: str) -> str:
    """Returns what an error calls a grammar, which is what the user wrote it as."""
    return "grammar" if _GBNF_RULE.search(grammar) else "schema"


def _unenforceable_error(error: str, grammar: str) -> NtxError:
    cause = _describe_error(error)
    noun = _noun_for(grammar)
    return NtxError(f"The {noun} cannot be enforced: {cause}. Change or remove that part.")


def _describe_error(error: str) -> str:
    """Shortens llguidance's error to a clause for our own message."""
    if error.startswith("NoExtension"):
        return "no text fits it"
    first_line = error.strip().splitlines()[0]
    message = _ERROR_PREAMBLE.sub("", first_line)
    cause, _, _ = message.partition(". Enable")  # Its advice is about options that we do not offer.
    return cause[:_MAX_ERROR_CHARS].rstrip(".:")

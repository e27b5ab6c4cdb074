"""Escapes the special tokens in what a chat template is given, so that they are encoded as text."""

import re
from typing import Any

from ntx_gds.tokenizer.special_tokens import BREAK, SpecialBreaker, replace_stray_surrogates
from ntx_gds.yield_points import yield_point

_FREE_TEXT_KEYS = ("content", "text", "reasoning_content", "thinking")
# A template that prints a whole list or dict writes a BREAK in it as this escape sequence.
_BREAK_REPR = ascii(BREAK)[1:-1]
_MAX_QUICK_CHARS = 100


class EscapedText(str):
    """Marks a string that reaches the template as it is, with any special tokens in it.

    Whatever a user wrote in it must already have been escaped with `ChatTemplate.escape`.
    """


class Escaper:
    """Puts a BREAK into some special tokens, wherever they occur in a JSON value."""

    def __init__(self, specials: frozenset[str]) -> None:
        specials |= {_BREAK_REPR}
        self._breaker = SpecialBreaker(specials)
        # Most strings are keys and names. One match shows that they need nothing, as they have
        # neither a surrogate nor a character with which a special token starts.
        first_chars = re.escape("".join({special[0] for special in specials}))
        self._harmless = re.compile(f"[^{first_chars}\ud800-\udfff]{{0,{_MAX_QUICK_CHARS}}}")

    def escape(self, value: Any, *, free_text: bool = False) -> Any:
        """Returns a copy of the value with all its strings escaped, keys included.

        A template may join `free_text` to other text, so it must not end in half a special token.
        """
        yield_point()
        if isinstance(value, EscapedText):
            return value
        if isinstance(value, str):
            return self._escape_string(value, free_text=free_text)
        if isinstance(value, list | tuple):
            return [self.escape(item, free_text=free_text) for item in value]
        if isinstance(value, dict):
            return {
                self.escape(key): self.escape(item, free_text=key in _FREE_TEXT_KEYS)
                for key, item in value.items()
            }
        return value

    def _escape_string(self, text: str, *, free_text: bool) -> str:
        if self._harmless.fullmatch(text):
            return text
        text = replace_stray_surrogates(text)
        text = self._breaker.break_whole(text)
        if free_text:
            text = self._breaker.break_unfinished(text)
        return text


def restore_breaks(prompt: str) -> str:
    """Returns a rendered prompt with the BREAKs that the template wrote as escape sequences."""
    return prompt.replace(_BREAK_REPR, BREAK)

"""Finds special tokens in text, and escapes them in text that must not produce any."""

import re
from collections.abc import Iterable

from ntx_gds.tokenizer.vocabulary import CONTROL_TYPES, Vocabulary

# A BREAK inside a special token's text keeps it from matching, and is removed before BPE.
# It is a lone high surrogate, which no text holds after `replace_stray_surrogates`.
BREAK = "\ud800"

_STRAY_SURROGATE = re.compile("[\ud800-\udc7f\udd00-\udfff]")
_ASCII_SPACE = " \t\n\v\f\r"


def replace_stray_surrogates(text: str) -> str:
    """Replaces lone surrogates, which JSON can carry, with U+FFFD.

    Those that stand for invalid UTF-8 bytes (`surrogateescape`) are kept.
    """
    return _STRAY_SURROGATE.sub("\ufffd", text)


class SpecialTokens:
    """Splits text at the control and user-defined tokens, which match whole and before BPE.

    The tokens in `rstrip_tokens` swallow the white space after them.
    """

    def __init__(self, vocabulary: Vocabulary, rstrip_tokens: Iterable[str]) -> None:
        self._ids = vocabulary.special_ids
        self._rstrip_tokens = frozenset(rstrip_tokens)
        self._longest_first = sorted(self._ids, key=_num_bytes, reverse=True)
        self.control = frozenset(
            text
            for text, token_id in self._ids.items()
            if vocabulary.types[token_id] in CONTROL_TYPES
        )
        self.user_defined = frozenset(self._ids.keys() - self.control)

    def split(self, text: str, *, parse_control: bool) -> list[str | int]:
        """Returns the ids of the special tokens in the text, and the non-empty texts between them.

        Of two tokens that overlap, the longer wins. User-defined tokens always match.
        """
        fragments: list[str | int] = [text] if text else []
        for special in self._longest_first:
            if special in text and (parse_control or special not in self.control):
                fragments = self._split_at(special, fragments)
        return fragments

    def _split_at(self, special: str, fragments: list[str | int]) -> list[str | int]:
        result: list[str | int] = []
        for fragment in fragments:
            if isinstance(fragment, int) or special not in fragment:
                result.append(fragment)
                continue

            first_text, *later_texts = fragment.split(special)
            result.append(first_text)
            for text in later_texts:
                if special in self._rstrip_tokens:
                    text = text.lstrip(_ASCII_SPACE)
                result.append(self._ids[special])
                result.append(text)
        return [fragment for fragment in result if fragment != ""]


def break_specials(text: str, specials: frozenset[str]) -> str:
    """Puts a BREAK after the first character of every occurrence of one of `specials`."""
    present = [re.escape(special) for special in specials if special in text]
    if not present:
        return text
    first_char = f"(?s)(?={'|'.join(present)})."
    return re.sub(first_char, rf"\g<0>{BREAK}", text)


def break_unfinished_special(text: str, specials: frozenset[str]) -> str:
    """Appends a BREAK if the text ends with the start of one of `specials`.

    Otherwise the text that a template puts next could complete the token. Templates trim
    messages, so the BREAK goes before any trailing white space.
    """
    trimmed = text.rstrip()
    for special in specials:
        earliest_start = max(0, len(trimmed) - len(special) + 1)
        start = trimmed.find(special[0], earliest_start)
        while start >= 0:
            if special.startswith(trimmed[start:]):
                return trimmed + BREAK + text[len(trimmed) :]
            start = trimmed.find(special[0], start + 1)
    return text


def _num_bytes(text: str) -> int:
    return len(text.encode("utf-8", "surrogateescape"))

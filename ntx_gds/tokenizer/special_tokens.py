"""Finds special tokens in text, and keeps them from being found in text that must stay text."""

import re
from collections.abc import Iterable

from ntx_gds.tokenizer.vocabulary import HIDDEN_TYPES, Vocabulary

# Written inside a special token's text so that it does not match, and removed before merging.
# A lone high surrogate: `well_formed` text cannot hold one.
BREAK = "\ud800"

_STRAY_SURROGATE = re.compile("[\ud800-\udc7f\udd00-\udfff]")
_ASCII_SPACE = " \t\n\v\f\r"


def well_formed(text: str) -> str:
    """Keeps the surrogates that stand for invalid UTF-8 bytes. Others, which JSON can carry, become U+FFFD."""
    return _STRAY_SURROGATE.sub("\ufffd", text)


class SpecialTokens:
    def __init__(self, vocabulary: Vocabulary, eat_space: Iterable[str]) -> None:
        """Tokens in `eat_space` swallow the white space after them."""
        self._ids = vocabulary.special_ids
        self._eat_space = frozenset(eat_space)
        self._longest_first = sorted(
            self._ids, key=lambda text: -len(text.encode("utf-8", "surrogateescape"))
        )
        self.control = frozenset(
            text for text, token in self._ids.items() if vocabulary.types[token] in HIDDEN_TYPES
        )
        self.user_defined = frozenset(self._ids.keys() - self.control)

    def split(self, text: str, *, parse_control: bool) -> list[str | int]:
        """Ids, and the non-empty texts between them. Of two tokens that overlap, the longer wins."""
        parts: list[str | int] = [text] if text else []
        for special in self._longest_first:
            if special in text and (parse_control or special not in self.control):
                parts = self._split_at(special, parts)
        return parts

    def _split_at(self, special: str, parts: list[str | int]) -> list[str | int]:
        found: list[str | int] = []
        for part in parts:
            if isinstance(part, int) or special not in part:
                found.append(part)
                continue
            first, *others = part.split(special)
            found.append(first)
            for other in others:
                found += (
                    self._ids[special],
                    other.lstrip(_ASCII_SPACE) if special in self._eat_space else other,
                )
        return [part for part in found if part != ""]


def break_specials(text: str, specials: frozenset[str]) -> str:
    """Puts BREAK after the first character of each of `specials` in the text."""
    present = "|".join(re.escape(special) for special in specials if special in text)
    return re.sub(f"(?s)(?={present}).", rf"\g<0>{BREAK}", text) if present else text


def break_unfinished_special(text: str, specials: frozenset[str]) -> str:
    """Puts BREAK after a trailing start of one of `specials`, which the text placed next could complete."""
    kept = text.rstrip()  # templates trim
    for special in specials:
        start = kept.find(special[0], max(0, len(kept) - len(special) + 1))
        while start >= 0:
            if special.startswith(kept[start:]):
                return kept + BREAK + text[len(kept) :]
            start = kept.find(special[0], start + 1)
    return text

"""Finds special tokens in text, and escapes them in text that must not produce any."""

import re
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix

from ntx_gds.tokenizer.context_limit import ContextLimit
from ntx_gds.tokenizer.vocabulary import CONTROL_TYPES, Vocabulary
from ntx_gds.yield_points import yield_point

# A BREAK inside a special token's text keeps it from matching, and is removed before BPE.
# It is a lone high surrogate, which no text holds after `replace_stray_surrogates`.
BREAK = "\ud800"

_STRAY_SURROGATE = re.compile("[\ud800-\udc7f\udd00-\udfff]")
_STRAY_SURROGATE_BUT_BREAK = re.compile("[\ud801-\udc7f\udd00-\udfff]")
_ASCII_SPACE = " \t\n\v\f\r"
_SCAN_CHARS = 1 << 18  # A regex holds the GIL, so it gets no more than this at once.


def replace_stray_surrogates(text: str, *, keep_breaks: bool = False) -> str:
    """Replaces lone surrogates, which JSON can carry, with U+FFFD.

    Those that stand for invalid UTF-8 bytes (`surrogateescape`) are kept.
    """
    if text.isascii():
        return text
    pattern = _STRAY_SURROGATE_BUT_BREAK if keep_breaks else _STRAY_SURROGATE
    parts = []
    for start in range(0, len(text), _SCAN_CHARS):
        yield_point()
        part = text[start : start + _SCAN_CHARS]
        try:
            part.encode()  # This finds a surrogate far more quickly than the regex does.
        except UnicodeEncodeError:
            part = pattern.sub("\ufffd", part)
        parts.append(part)
    return "".join(parts)


class SpecialTokens:
    """Splits text at the control and user-defined tokens, which match whole and before BPE.

    The tokens in `rstrip_tokens` swallow the white space after them.
    """

    def __init__(self, vocabulary: Vocabulary, rstrip_tokens: Iterable[str]) -> None:
        self._ids = vocabulary.special_ids
        self._rstrip_tokens = frozenset(rstrip_tokens)
        longest_first = sorted(self._ids, key=_num_bytes, reverse=True)
        self._priority = {text: index for index, text in enumerate(longest_first)}
        self._finder = _Finder(self._ids)
        self.control = frozenset(
            text
            for text, token_id in self._ids.items()
            if vocabulary.types[token_id] in CONTROL_TYPES
        )
        self.user_defined = frozenset(self._ids.keys() - self.control)

    def split(
        self, text: str, *, parse_control: bool, limit: ContextLimit | None = None
    ) -> list[str | int]:
        """Returns the ids of the special tokens in the text, and the non-empty texts between them.

        Of two tokens that overlap, the longer wins. User-defined tokens always match. It raises a
        PromptTooLongError if the special tokens alone are far beyond `limit`.
        """
        fragments: list[str | int] = [text] if text else []
        num_specials = 0
        for special in sorted(self._finder.find(text), key=self._priority.__getitem__):
            if special in self.control and not parse_control:
                continue
            yield_point()
            unsplit = fragments
            fragments = []
            for fragment in unsplit:
                if isinstance(fragment, int) or special not in fragment:
                    fragments.append(fragment)
                    continue
                if limit:
                    num_specials += fragment.count(special)
                    limit.check_at_least(num_specials)
                fragments += self._split_at(special, fragment)
        return fragments

    def _split_at(self, special: str, text: str) -> list[str | int]:
        first_text, *later_texts = text.split(special)
        fragments: list[str | int] = [first_text] if first_text else []
        for later_text in later_texts:
            fragments.append(self._ids[special])
            if special in self._rstrip_tokens:
                later_text = later_text.lstrip(_ASCII_SPACE)
            if later_text:
                fragments.append(later_text)
        return fragments


class SpecialBreaker:
    """Keeps some special tokens from matching in a text."""

    def __init__(self, specials: frozenset[str]) -> None:
        breakable = [special for special in specials if len(special) > 1]
        self._finder = _Finder(breakable)
        self._starts = {special[:end] for special in breakable for end in range(1, len(special))}
        self._max_start_chars = max(map(len, self._starts), default=0)

    def break_whole(self, text: str) -> str:
        """Puts a BREAK into every occurrence of one of the tokens."""
        for special in self._finder.find(text):
            broken = special[0] + BREAK + special[1:]
            while special in text:  # One pass misses occurrences that overlap.
                yield_point()
                text = text.replace(special, broken)
        return text

    def break_unfinished(self, text: str) -> str:
        """Appends a BREAK if the text ends with the start of one of the tokens.

        Otherwise the text that a template puts next could complete the token. Templates trim
        messages, so the BREAK goes before any trailing white space.
        """
        trimmed = text.rstrip()
        for num_chars in range(1, min(self._max_start_chars, len(trimmed)) + 1):
            if trimmed[-num_chars:] in self._starts:
                return trimmed + BREAK + text[len(trimmed) :]
        return text


class _Finder:
    """Tells which of many strings occur in a text, without a search for each.

    A vocabulary can have thousands of special tokens, but they share their prefixes. So they form
    a radix tree, and a branch is searched only if the text has its prefix.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = frozenset(strings)
        self._branches: dict[str, list[str]] = {}  # These are the next prefixes after each prefix.
        pending = [("", sorted(self._strings))]
        while pending:
            prefix, members = pending.pop()
            depth = len(prefix)
            longer = [string for string in members if len(string) > depth]
            self._branches[prefix] = []
            for _, group in groupby(longer, key=itemgetter(depth)):
                branch_members = list(group)
                branch = commonprefix(branch_members)
                self._branches[prefix].append(branch)
                pending.append((branch, branch_members))

    def find(self, text: str) -> list[str]:
        found = []
        pending = [""]
        while pending:
            prefix = pending.pop()
            if prefix in self._strings:
                found.append(prefix)
            for branch in self._branches[prefix]:
                if len(text) > _SCAN_CHARS:
                    yield_point()
                if branch in text:
                    pending.append(branch)
        return found


def _num_bytes(text: str) -> int:
    return len(text.encode("utf-8", "surrogateescape"))

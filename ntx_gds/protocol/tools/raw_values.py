"""This module finds the end of a value that stands between tags (Qwen XML and GLM).

These formats have no escapes. So a value may quote its own end tag, and models also leave that
tag out. What follows the tag usually tells which it is:

    Oslo</parameter><parameter=days>        The next key follows, so the value ends.
    End with </parameter> and go on.        Text follows, so the tag is quoted.
    Oslo</function></tool_call>             The end tag may be missing.

Where doubt remains, as in the last line, the value stops streaming and the rest of the answer
decides. If a later end tag has no key of its own, it is this value's, and all before it is quoted.
"""

import re
from collections.abc import Callable
from enum import Enum, auto

from ntx_gds.protocol.tools.formats import ArgumentTags, ToolCallFormat
from ntx_gds.protocol.tools.names import MAX_NAME_CHARS, NAME_CHAR
from ntx_gds.protocol.tools.parameter_grammar import MAX_BREAKS_AFTER_VALUE
from ntx_gds.protocol.tools.parameters import Parameter
from ntx_gds.protocol.tools.text_reader import Step, TextReader, UnfinishedCallError

_MISSPELLING_CHAR = re.compile(r"[\w/]")  # Models write `</parameter1>` and `</parameter/>`.
_MAX_MISSPELLING_CHARS = 12


class _Next(Enum):
    """Says what follows a place at which a value might end."""

    KEY = auto()
    LAST_TAGS = auto()  # The call ends, and so does the text unless another call starts.
    TAGS_AND_TEXT = auto()  # The call ends, and text follows it.
    NEW_LINE = auto()
    TEXT = auto()


class RawValueReader:
    """Reads one raw value, through its end tag.

    `sees_new_key` tells whether the tags of a parameter that the call still lacks come next.
    A value that `is_held` belongs to a call that may only be a draft or an example.
    """

    def __init__(
        self,
        reader: TextReader,
        tool_format: ToolCallFormat,
        tags: ArgumentTags,
        sees_new_key: Callable[[], Step[bool]],
        *,
        is_held: bool,
    ) -> None:
        self._reader = reader
        self._format = tool_format
        self._tags = tags
        self._end_tag = tags.after_value.strip()
        self._sees_new_key = sees_new_key
        self._is_held = is_held
        self._quotes_key = False  # The value has quoted a key, whose end tag may follow.
        self._quotes_end_tag = False

    def read(self, emit: Callable[[str], None]) -> Step[None]:
        """Gives `emit` the value as it becomes certain."""
        yield from self._read_until(self._match_end, emit)

    def read_enforced(self, emit: Callable[[str], None], parameter: Parameter) -> Step[None]:
        """Reads a value up to where parameter_grammar.py ends it."""
        start = self._reader.position
        emit((yield from self._reader.read_while(bool, limit=parameter.min_length)))
        if parameter.is_free_text:
            yield from self._read_until(lambda: self._match_free_text_end(start), emit)
        else:
            end = self._tags.after_value.lstrip()
            yield from self._read_until(lambda: self._reader.match(end), emit)

    def _match_free_text_end(self, value_start: int) -> Step[bool]:
        reader = self._reader
        tag_start = reader.position
        starts_line = reader.behind(1) == "\n"
        if not (yield from reader.match(self._end_tag)):
            return False
        yield from reader.read_while("\n".__eq__, limit=MAX_BREAKS_AFTER_VALUE)
        is_end = (yield from reader.peek()) in ("<", "")
        if is_end and self._tags.ends_on_own_line and not starts_line:
            is_end = self._tags.element_start not in reader.since(value_start)
        if not is_end:
            reader.rewind(tag_start)
        return is_end

    def _read_until(
        self, match_end: Callable[[], Step[bool]], emit: Callable[[str], None]
    ) -> Step[None]:
        """Asks `match_end` at each tag. If it declines, what it has moved past is text."""
        reader = self._reader
        while True:
            emit(reader.read_available("<\n"))
            start = reader.position
            has_line_break = yield from reader.match("\n")
            tag_start = reader.position
            char = yield from reader.peek()
            if char in ("<", "") and (yield from match_end()):
                has_end_tag = reader.position > tag_start
                if has_line_break and not self._owns_line_break(has_end_tag=has_end_tag):
                    emit("\n")
                return
            if not char:
                raise UnfinishedCallError
            if reader.position == tag_start:
                yield from reader.match("<")
            emit(reader.since(start))

    def _owns_line_break(self, *, has_end_tag: bool) -> bool:
        """Tells whether a line break at the value's end is the format's, and not the value's."""
        if has_end_tag:
            return self._tags.ends_on_own_line
        return "\n" in self._tags.after_value

    def _match_end(self) -> Step[bool]:
        reader = self._reader
        start = reader.position
        if not (yield from reader.peek()):
            return reader.ended_turn and not self._quotes_end_tag
        if not (yield from reader.match(self._end_tag.removesuffix(">"))):
            return (yield from self._match_missing_end())

        yield from reader.read_while(_MISSPELLING_CHAR.match, limit=_MAX_MISSPELLING_CHARS)
        yield from reader.match(">")
        is_exact = reader.since(start) == self._end_tag
        following = yield from reader.look(self._read_next())
        if following is _Next.TEXT or (following is _Next.NEW_LINE and not is_exact):
            self._quotes_end_tag |= is_exact
            return False

        is_repair = not is_exact or self._quotes_key or following is _Next.NEW_LINE
        may_be_quoted = following is _Next.TAGS_AND_TEXT and not self._is_held
        if not is_repair and not may_be_quoted:
            return True
        if (yield from self._skip_to_later_end()):
            return False
        if is_repair:
            yield from self._require_ended_turn()
        return True

    def _match_missing_end(self) -> Step[bool]:
        """Tells whether the value ends without its tag, at a key or at the call's end."""
        reader = self._reader
        starts_line = reader.behind(1) == "\n"
        keys_start_lines = "\n" in self._tags.after_value
        if (yield from reader.look(reader.match(self._tags.before_key))):
            if (keys_start_lines and not starts_line) or not (yield from self._sees_new_key()):
                self._quotes_key = True
                return False
        elif (yield from reader.look(self._match_header())):
            yield from self._skip_quoted_call()
            return False
        elif not (yield from reader.look(self._match_closed_call())):
            return False

        if (yield from self._skip_to_later_end()):
            return False
        if self._quotes_end_tag:  # That tag may have been the real one.
            raise UnfinishedCallError
        yield from self._require_ended_turn()
        return True

    def _skip_quoted_call(self) -> Step[None]:
        """Moves past the header of a call that stands in the value, or past all of that call.

        If it takes the value's only end tag, the model may also have given up and started anew.
        """
        reader = self._reader
        if (yield from self._skip_to_later_end()):
            return
        start = reader.position
        starts_line = reader.behind(1) == "\n"
        yield from self._match_header()
        is_laid_out = starts_line and self._format.after_name in reader.since(start)
        if self._is_held or is_laid_out:
            raise UnfinishedCallError

    def _require_ended_turn(self) -> Step[None]:
        if not (yield from self._reader.wait_for_end()):
            raise UnfinishedCallError

    def _skip_to_later_end(self) -> Step[bool]:
        """Moves to a later end tag that has no key of its own, if the answer holds one."""
        reader = self._reader
        if not reader.may_look_far:
            return False
        start = reader.position
        num_open_keys = 0
        expects_key = True  # A key that is only mentioned in a sentence opens nothing.
        while True:
            reader.read_available("<")
            tag_start = reader.position
            starts_line = reader.behind(1) == "\n"
            if (yield from reader.match(self._end_tag)):
                following = yield from reader.look(self._read_next())
                if num_open_keys == 0 and following not in (_Next.TEXT, _Next.NEW_LINE):
                    break
                if following is not _Next.TEXT:
                    num_open_keys = max(num_open_keys - 1, 0)
                expects_key = following is _Next.KEY
            elif (yield from reader.match(self._tags.before_key)):
                if expects_key or starts_line:
                    num_open_keys += 1
                expects_key = False
            elif (yield from self._match_call_start()):
                expects_key = True
            elif not (yield from reader.read_char()):
                reader.rewind(start)
                return False

        reader.rewind(tag_start)
        if reader.behind(1) == "\n":
            reader.rewind(tag_start - 1)
        self._quotes_key = False
        return True

    def _read_next(self) -> Step[_Next]:
        reader = self._reader
        if (yield from reader.match_tag(self._tags.before_key)):
            return _Next.KEY
        has_end_tags = yield from self._match_call_end()
        if (yield from self._is_at_call_or_end()):
            return _Next.LAST_TAGS
        if has_end_tags:
            return _Next.TAGS_AND_TEXT
        return _Next.NEW_LINE if "\n" in (yield from reader.read_space()) else _Next.TEXT

    def _match_closed_call(self) -> Step[bool]:
        """Matches the call's end tags, unless a sentence goes on after them."""
        if not (yield from self._match_call_end()):
            return False
        if (yield from self._is_at_call_or_end()):
            return True
        return "\n" in (yield from self._reader.read_space())

    def _match_call_end(self) -> Step[bool]:
        start = self._reader.position
        yield from self._reader.match_tag(self._format.call_end)
        while (yield from self._reader.match_tag(self._format.after_calls)):
            pass
        return self._reader.position > start

    def _is_at_call_or_end(self) -> Step[bool]:
        reader = self._reader
        if (yield from reader.at_end()) or (yield from reader.look(self._match_call_start())):
            return True
        for tag in (self._format.call_end, self._format.after_calls):
            if (yield from reader.look(reader.match_end_tag(tag))):
                return True
        return False

    def _match_call_start(self) -> Step[bool]:
        has_marker = yield from self._reader.match_any_tag(self._format.markers)
        has_start = yield from self._reader.match_tag(self._format.call_start)
        return has_marker or has_start

    def _match_header(self) -> Step[bool]:
        """Reads the start of a call, and tells whether it goes on through its first key's tag."""
        reader = self._reader
        if not (yield from self._match_call_start()):
            return False
        name = yield from reader.read_while(NAME_CHAR.match, limit=MAX_NAME_CHARS)
        yield from reader.match_tag(self._format.after_name)
        return bool(name) and (yield from reader.match_tag(self._tags.before_key))

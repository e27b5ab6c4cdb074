"""This module finds the end of a value that stands between tags.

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
from ntx_gds.protocol.tools.holds import Hold
from ntx_gds.protocol.tools.names import MAX_NAME_CHARS, NAME_CHAR
from ntx_gds.protocol.tools.open_keys import OpenKeys
from ntx_gds.protocol.tools.parameter_grammar import MAX_BREAKS_AFTER_VALUE
from ntx_gds.protocol.tools.parameters import Parameter
from ntx_gds.protocol.tools.text_reader import Step, TextReader, UnfinishedCallError

_MISSPELLING_CHAR = re.compile(r"[\w/]")  # Models write `</parameter1>` and `</parameter/>`.
_MAX_MISSPELLING_CHARS = 12
_BEFORE_REAL_CALL = re.compile(r"[\n>.:!?。：] ?\Z")  # A line, a tag or a sentence has ended.


class _Next(Enum):
    """Says what follows a place at which a value might end."""

    KEY = auto()
    LAST_TAGS = auto()  # The call ends, and so does the text unless another call starts.
    OTHER_CALL = auto()  # Another call starts, though this one lacks its end tags.
    TAGS_AND_LINE = auto()  # The call ends, and text follows on a new line.
    TAGS_AND_TEXT = auto()  # The call ends, and text follows on the same line.
    NEW_LINE = auto()
    TEXT = auto()


_PLAIN_ENDS = (_Next.KEY, _Next.LAST_TAGS, _Next.OTHER_CALL, _Next.TAGS_AND_LINE)
_SLIPS = (_Next.OTHER_CALL, _Next.TAGS_AND_TEXT, _Next.NEW_LINE)


class RawValueReader:
    """Reads one raw value, through its end tag.

    `sees_new_key` tells whether the tags of a parameter that the call still lacks come next.
    `hold` tells whether the value's call may only be a draft or an example.
    """

    def __init__(
        self,
        reader: TextReader,
        tool_format: ToolCallFormat,
        tags: ArgumentTags,
        sees_new_key: Callable[[], Step[bool]],
        *,
        hold: Hold,
    ) -> None:
        self._reader = reader
        self._format = tool_format
        self._tags = tags
        self._end_tag = tags.after_value.strip()
        self._sees_new_key = sees_new_key
        self._hold = hold
        self._start = 0  # The value starts at this position.
        self._quotes_key = False  # The value has quoted a key, whose end tag may follow.
        self._quotes_end_tag = False

    def read(self, emit: Callable[[str], None]) -> Step[None]:
        """Gives `emit` the value as it becomes certain."""
        self._start = self._reader.position
        yield from self._read_until(self._match_end, emit)

    def read_enforced(self, emit: Callable[[str], None], parameter: Parameter) -> Step[None]:
        """Reads a value up to where parameter_grammar.py ends it."""
        self._start = self._reader.position
        emit((yield from self._reader.read_while(bool, limit=parameter.min_length)))
        if parameter.is_free_text:
            yield from self._read_until(self._match_free_text_end, emit)
        else:
            end = self._tags.after_value.lstrip()
            yield from self._read_until(lambda: self._reader.match(end), emit)

    def _match_free_text_end(self) -> Step[bool]:
        reader = self._reader
        tag_start = reader.position
        starts_line = reader.behind(1) == "\n"
        if not (yield from reader.match(self._end_tag)):
            return False
        yield from reader.read_while("\n".__eq__, limit=MAX_BREAKS_AFTER_VALUE)
        is_end = (yield from reader.peek()) in ("<", "")
        if is_end and self._tags.ends_on_own_line and not starts_line:
            is_end = self._tags.element_start not in reader.since(self._start)
        elif is_end and self._format.has_common_end_tag and (yield from reader.peek()):
            is_end = yield from reader.look(reader.match_any(self._format.tags_after_value))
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
        is_in_place = reader.behind(1) == "\n" or not self._tags.ends_on_own_line
        if not (yield from reader.peek()):
            return reader.ended_turn and self._may_end_without_tags()
        if not (yield from reader.match(self._end_tag.removesuffix(">"))):
            return (yield from self._match_missing_end())

        yield from reader.read_while(_MISSPELLING_CHAR.match, limit=_MAX_MISSPELLING_CHARS)
        yield from reader.match(">")
        is_exact = reader.since(start) == self._end_tag
        following = yield from reader.look(self._read_next())
        if following is _Next.TEXT or (following is _Next.NEW_LINE and not is_exact):
            self._quotes_end_tag |= is_exact
            return False

        has_odd_key = following is _Next.KEY and not (yield from self._sees_new_key())
        is_repair = not is_exact or self._quotes_key or has_odd_key or following in _SLIPS
        # A call that must end the turn is none if text follows, so there is no need to look on.
        has_text_after = following is _Next.TAGS_AND_LINE and self._hold is not Hold.UNTIL_TURN_ENDS
        if is_in_place and not is_repair and not has_text_after:
            return True
        is_well_formed = is_exact and is_in_place and not self._quotes_key
        if (yield from self._skip_to_later_end(is_well_formed=is_well_formed)):
            return False
        if has_odd_key:  # The model may have made up a parameter, or the value may quote one.
            is_laid_out = is_in_place and (yield from self._sees_key_in_place())
            if self._quotes_key or not is_laid_out:
                raise UnfinishedCallError
        if is_repair:
            yield from self._require_ended_turn()
        return True

    def _may_end_without_tags(self) -> bool:
        """Tells whether the turn's end may be the value's too, though no tag at all closes it.

        A longer text was more likely cut short, as when a file quotes the token that ends a turn.
        """
        return not self._quotes_end_tag and "\n" not in self._reader.since(self._start).rstrip()

    def _sees_key_in_place(self) -> Step[bool]:
        """Tells whether a key follows the end tag with exactly the format's white space."""
        space = self._tags.after_value.partition(self._end_tag)[2]
        return (yield from self._reader.look(self._reader.match(space + self._tags.before_key)))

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
        if self._hold is not Hold.NONE or is_laid_out:
            raise UnfinishedCallError
        self._quotes_key = True

    def _require_ended_turn(self) -> Step[None]:
        if not (yield from self._reader.wait_for_end()):
            raise UnfinishedCallError

    def _skip_to_later_end(self, *, is_well_formed: bool = False) -> Step[bool]:
        """Moves to a later end tag that has no key of its own, if the answer holds one.

        The value's end is unclear if the only such tags are in the middle of a sentence, which may
        just mention them. So it is if the end here `is_well_formed`, and the tag may have a key.
        """
        reader = self._reader
        if not reader.may_look_far:
            raise UnfinishedCallError
        start = reader.position
        is_unclear = False
        keys = OpenKeys()
        while True:
            keys.pass_text((yield from reader.read_while("<".__ne__)))
            tag_start = reader.position
            before = reader.behind(2)
            starts_line = before.endswith("\n")
            if (yield from reader.match(self._end_tag)):
                following = yield from reader.look(self._read_next())
                has_key = keys.close(is_followed_by_text=following is _Next.TEXT)
                if not has_key and following in _PLAIN_ENDS:
                    if is_well_formed and keys.has_lapsed:
                        raise UnfinishedCallError
                    break
                is_unclear |= not has_key and following is _Next.TAGS_AND_TEXT
            elif (yield from reader.match(self._tags.before_key)):
                keys.open(starts_line=starts_line)
            elif (yield from self._match_call_start()):
                yield from self._read_name()
                keys.start_call(is_inline=not _BEFORE_REAL_CALL.search(before))
            elif (yield from reader.read_char()):
                keys.pass_text("<")
            elif is_unclear:
                raise UnfinishedCallError
            else:
                reader.rewind(start)
                return False

        reader.rewind(tag_start - 1 if starts_line else tag_start)
        self._quotes_key = False
        return True

    def _read_next(self) -> Step[_Next]:
        reader = self._reader
        if (yield from reader.match_tag(self._tags.before_key)):
            return _Next.KEY
        has_end_tags = yield from self._match_call_end()
        if (yield from self._is_at_end()):
            return _Next.LAST_TAGS
        if (yield from reader.look(self._match_call_start())):
            return _Next.LAST_TAGS if has_end_tags else _Next.OTHER_CALL
        ends_line = "\n" in (yield from reader.read_space())
        if has_end_tags:
            return _Next.TAGS_AND_LINE if ends_line else _Next.TAGS_AND_TEXT
        return _Next.NEW_LINE if ends_line else _Next.TEXT

    def _match_closed_call(self) -> Step[bool]:
        """Matches the call's end tags, unless a sentence goes on after them."""
        if not (yield from self._reader.look(self._match_call_end())):
            return False
        return (yield from self._read_next()) is not _Next.TAGS_AND_TEXT

    def _match_call_end(self) -> Step[bool]:
        start = self._reader.position
        yield from self._reader.match_tag(self._format.call_end)
        while (yield from self._reader.match_tag(self._format.after_calls)):
            pass
        return self._reader.position > start

    def _is_at_end(self) -> Step[bool]:
        """Tells whether the text ends here, or with an end tag that a stop string completes."""
        reader = self._reader
        if (yield from reader.at_end()):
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
        name = yield from self._read_name()
        return bool(name) and (yield from reader.match_tag(self._tags.before_key))

    def _read_name(self) -> Step[str]:
        yield from self._reader.match(self._format.before_name)
        name = yield from self._reader.read_while(NAME_CHAR.match, limit=MAX_NAME_CHARS)
        yield from self._reader.match_tag(self._format.after_name)
        return name

r"""This module copies the JSON that a model writes as strict JSON, while it arrives.

Valid JSON is copied unchanged. These slips leave no doubt about what was meant, and are repaired:

    a raw line break or tab in a string     It is escaped.
    an escape that JSON lacks, as in "\d"   The backslash is kept as text.
    'single quotes', True, False, None      They become their JSON forms.
    a comma before a closing bracket        It is dropped.
    missing closing brackets                They are added, if the model has ended its turn.

Anything else raises `UnfinishedCallError`. That includes a string that never ends, and a quote
that is not escaped, since nothing tells where such a string was meant to end.
"""

import json
import re
import string
from collections.abc import Callable, Sequence

from ntx_gds.chat.harmony import LABELS
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.tools.text_reader import Step, TextReader, UnfinishedCallError
from ntx_gds.protocol.validation.body import MAX_DEPTH, parse_json

QUOTES = ('"', "'")
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}

# A client may send the arguments back as an object, some levels deep in its request.
_MAX_LEVELS = MAX_DEPTH - 10
_SCALAR_CHAR = re.compile(r"[A-Za-z0-9.+-]")
_NOT_JSON_SPACE = re.compile(r"[^ \t\r\n]")
_SPECIAL_IN_STRING = frozenset(["\\", *QUOTES, *LABELS, *map(chr, range(0x20))])
_SIMPLE_ESCAPES = frozenset('"\\/bfnrt')


def escape(text: str) -> str:
    """Returns text as it is written between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def repair_json(text: str) -> str | None:
    """Returns a complete text as strict JSON, or None if it is not one value."""
    reader = TextReader()
    reader.append(text.strip())
    reader.complete(ended_turn=True, stop_string="")
    pieces: list[str] = []
    try:
        next(JsonCopier(reader, pieces.append).copy_value(), None)
    except UnfinishedCallError:
        return None
    return None if reader.read_available("") else "".join(pieces)


class JsonCopier:
    """Reads JSON, and gives it to `emit` in pieces. One of `end_tags` may come after it."""

    def __init__(
        self, reader: TextReader, emit: Callable[[str], None], end_tags: Sequence[str] = ()
    ) -> None:
        self._reader = reader
        self._emit = emit
        self._end_tags = end_tags

    def copy_value(self, level: int = 1) -> Step[None]:
        char = yield from self._reader.peek()
        if char in QUOTES:
            yield from self._copy_string()
        elif char in ("{", "["):
            yield from self.copy_without_last_bracket(level)
            self._emit("}" if char == "{" else "]")
        else:
            yield from self._copy_scalar()

    def copy_without_last_bracket(self, level: int = 0) -> Step[None]:
        """Reads a whole object or array, and emits all of it but its closing bracket."""
        if level >= _MAX_LEVELS:
            raise UnfinishedCallError
        opening = yield from self._reader.read_char()
        closing = "}" if opening == "{" else "]"
        self._emit(opening)

        comma = ""  # It waits for the next item, since it may be a trailing one.
        expects_item = True
        while True:
            space = yield from self._read_space()
            if (yield from self._reader.match(closing)):
                self._emit(space)
                return
            if (yield from self._lacks_bracket()):
                return
            if expects_item:
                self._emit(comma + space)
                if opening == "{":
                    yield from self._copy_key()
                yield from self.copy_value(level + 1)
            elif (yield from self._reader.match(",")):
                comma = space + ","
            else:
                raise UnfinishedCallError
            expects_item = not expects_item

    def _lacks_bracket(self) -> Step[bool]:
        """Tells whether the call ends here, though a bracket is still open."""
        reader = self._reader
        if not (yield from reader.peek()):
            return reader.ended_turn
        if (yield from reader.look(reader.match_any_tag(self._end_tags))):
            return (yield from reader.wait_for_end())
        return False

    def _copy_key(self) -> Step[None]:
        if (yield from self._reader.peek()) not in QUOTES:
            raise UnfinishedCallError
        yield from self._copy_string()
        space_before = yield from self._read_space()
        if not (yield from self._reader.match(":")):
            raise UnfinishedCallError
        space_after = yield from self._read_space()
        self._emit(f"{space_before}:{space_after}")

    def _copy_string(self) -> Step[None]:
        quote = yield from self._reader.read_char()
        self._emit('"')
        while True:
            self._emit(self._reader.read_available(_SPECIAL_IN_STRING))
            char = yield from self._reader.read_char()
            if not char or char in LABELS:  # The text has ended, or Harmony's message has.
                raise UnfinishedCallError
            if char == quote:
                self._emit('"')
                return
            if char == "\\":
                self._emit((yield from self._read_escape()))
            else:
                self._emit(escape(char))

    def _read_escape(self) -> Step[str]:
        """Reads what follows a backslash. Returns the JSON for both."""
        reader = self._reader
        if (yield from reader.peek()) in _SIMPLE_ESCAPES:
            return "\\" + (yield from reader.read_char())
        if (yield from reader.match("'")):
            return "'"
        if (yield from reader.match("u")):
            digits = yield from reader.read_while(string.hexdigits.__contains__, limit=4)
            return f"\\u{digits}" if len(digits) == 4 else f"\\\\u{digits}"
        return "\\\\"

    def _copy_scalar(self) -> Step[None]:
        word = yield from self._reader.read_while(_SCALAR_CHAR.match)
        word = PYTHON_LITERALS.get(word, word)
        try:
            parse_json(word)
        except RequestError:
            raise UnfinishedCallError from None
        self._emit(word)

    def _read_space(self) -> Step[str]:
        space = yield from self._reader.read_space()
        return _NOT_JSON_SPACE.sub(" ", space)

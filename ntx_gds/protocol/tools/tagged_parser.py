"""This streaming parser finds tool calls that start with the function's name.

Qwen XML and GLM then write each argument between tags, and the parser translates them into JSON:

    <tool_call>
    <function=weather>              a delta with the name "weather"
    <parameter=city>                {"city":
    Oslo                            "Oslo"
    </parameter>
    <parameter=days>                , "days":
    3                               3
    </parameter>
    </function>                     }
    </tool_call>

Only the tool's schema tells that `3` is a number and not a string (see parameters.py). DeepSeek
and Kimi write the arguments as one JSON object, which passes through as it is.

The parser is a recursive descent made of generators. A step yields when it runs out of text, and
`push` resumes it there, so read `yield from` as a call that may wait. Whitespace is optional in
and around the format's delimiters.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping
from typing import TypeVar

from ntx_gds.chat.reasoning import certain_length
from ntx_gds.protocol.tools.formats import ArgumentTags, ToolCallFormat
from ntx_gds.protocol.tools.parameter_grammar import is_written_raw
from ntx_gds.protocol.tools.parameters import Parameter, Parameters
from ntx_gds.protocol.tools.streaming import JsonObjectScanner, ToolCallDelta

_Result = TypeVar("_Result")
_Step = Generator[None, None, _Result]

_NAME_CHAR = re.compile(r"[\w.:/-]")
_CALL_NUMBER = re.compile(r":\d+$")


class TaggedCallParser:
    """Implements `ToolCallParser` for the formats in which a call starts with its name.

    `parameters` is keyed by function name. `constrained` says that the text follows the grammar of
    parameter_grammar.py, under which some strings are written as JSON.

    The `_match` methods look ahead: they move `_cursor` through `_buffer`, and it can move back.
    The `_take` and `_drop` methods remove text from the buffer for good, and reset the cursor.
    """

    def __init__(
        self,
        tool_format: ToolCallFormat,
        parameters: Mapping[str, Parameters],
        *,
        constrained: bool,
    ) -> None:
        self._format = tool_format
        self._parameters = parameters
        self._constrained = constrained
        self._buffer = ""
        self._cursor = 0
        self._text_ended = False
        self._content = ""
        self._deltas: list[ToolCallDelta] = []
        self._steps = self._parse_answer()

    def push(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        self._buffer += text
        next(self._steps, None)
        content = self._content
        deltas = self._deltas
        self._content = ""
        self._deltas = []
        return content, deltas

    def finish(self) -> tuple[str, list[ToolCallDelta]]:
        self._text_ended = True
        return self.push("")

    def _parse_answer(self) -> _Step[None]:
        while (yield from self._parse_content()):
            name = yield from self._parse_header()
            if not name:  # The marker was only text.
                self._content += self._take(self._cursor)
                continue
            while name:
                yield from self._parse_call(name)
                if not self._format.call_start:  # Then only a new marker can start another call.
                    break
                name = yield from self._parse_header()
            yield from self._drop(self._format.after_calls)
            yield from self._drop_whitespace()

    def _parse_content(self) -> _Step[bool]:
        """Emits content up to the next marker. Returns False if the text ends without one.

        The marker and the whitespace before it stay in the buffer, with the cursor just past them.
        """
        marker = self._format.markers[0]
        while marker not in self._buffer:
            if self._text_ended:
                self._content += self._take(len(self._buffer))
                return False
            self._content += self._take(certain_length(self._buffer, [marker]))
            yield
        before_marker = self._buffer[: self._buffer.index(marker)]
        self._content += self._take(len(before_marker.rstrip()))
        self._cursor = self._buffer.index(marker) + len(marker)
        return True

    def _parse_header(self) -> _Step[str]:
        """Consumes a call up to its arguments, and returns the function's name.

        If no call comes next, it returns "" and leaves the buffer and the cursor as they were.
        """
        start = self._cursor
        if (yield from self._match(self._format.call_start)):
            name = yield from self._match_name()
            header_end = self._cursor
            if name and (yield from self._match_arguments_or_end()):
                self._take(header_end)
                return name
        self._cursor = start
        return ""

    def _match_name(self) -> _Step[str]:
        """Moves past a function's name and any delimiters around it. Returns the name."""
        yield from self._match(self._format.before_name)
        yield from self._match_whitespace()
        name = ""
        char = yield from self._peek()
        while _NAME_CHAR.match(char):
            name += char
            self._cursor += 1
            char = yield from self._peek()
        if self._format.before_id and (yield from self._match(self._format.before_id)):
            while _NAME_CHAR.match((yield from self._peek())):
                self._cursor += 1
        yield from self._match(self._format.after_name)
        return _CALL_NUMBER.sub("", name) if self._format.numbered else name

    def _match_arguments_or_end(self) -> _Step[bool]:
        """Tells a call from prose by what follows the name: its arguments, or the call's end."""
        tags = self._format.tags
        arguments_start = tags.before_key if tags else "{"
        if (yield from self._match(arguments_start)):
            return True
        end = self._format.call_end or self._format.after_calls
        return bool(end) and (yield from self._match(end))

    def _parse_call(self, name: str) -> _Step[None]:
        self._deltas.append(ToolCallDelta(name, ""))
        if self._format.tags:
            parameters = self._parameters.get(name) or Parameters({})
            yield from self._parse_tagged_arguments(self._format.tags, parameters)
        else:
            yield from self._parse_json_arguments()
        yield from self._drop(self._format.call_end)

    def _parse_json_arguments(self) -> _Step[None]:
        yield from self._drop_whitespace()
        if not self._buffer.startswith("{"):
            self._emit_arguments("{}")
            return
        scanner = JsonObjectScanner()
        while True:
            end = scanner.find_end(self._buffer)
            if end is not None:
                self._emit_arguments(self._take(end))
                return
            self._emit_arguments(self._take(len(self._buffer)))
            if self._text_ended:
                return
            yield

    def _parse_tagged_arguments(self, tags: ArgumentTags, parameters: Parameters) -> _Step[None]:
        """Emits the arguments as a JSON object. If the text ends inside one, it stays unclosed."""
        self._emit_arguments("{")
        separator = ""
        while (yield from self._match(tags.before_key)):
            self._take(self._cursor)
            key_pieces: list[str] = []
            if not (yield from self._take_until(tags.after_key, key_pieces.append)):
                return
            key = "".join(key_pieces).strip()
            self._emit_arguments(f"{separator}{_to_json(key)}: ")

            yield from self._drop(tags.before_value)
            # `_drop` stops before trailing whitespace. Only one line break of it is the format's.
            if tags.before_value.endswith("\n") and (yield from self._peek()) == "\n":
                self._take(1)
            if not (yield from self._parse_value(tags, parameters[key])):
                return
            separator = ", "
        self._emit_arguments("}")

    def _parse_value(self, tags: ArgumentTags, parameter: Parameter) -> _Step[bool]:
        """Emits one argument's value as JSON. Returns False if the text ends before its end tag.

        A value that can only be a string streams. Any other value waits for its end.
        """
        end_tag = tags.after_value.rstrip()
        if self._constrained and not is_written_raw(parameter, tags):
            return (yield from self._parse_json_value(end_tag))

        # Under the grammar, an end tag that comes before `minLength` is part of the string.
        min_chars = 0
        if self._constrained and parameter.length_bounds:
            min_chars = parameter.length_bounds.minimum

        if parameter.types == {"string"}:
            self._emit_arguments('"')
            closed = yield from self._take_until(end_tag, self._emit_string_piece, min_chars)
            if closed:
                self._emit_arguments('"')
            return closed

        pieces: list[str] = []
        closed = yield from self._take_until(end_tag, pieces.append, min_chars)
        if closed:
            value = parameter.parse_value("".join(pieces))
            self._emit_arguments(_to_json(value))
        return closed

    def _parse_json_value(self, end_tag: str) -> _Step[bool]:
        """Emits a value that the grammar has made the model write as JSON."""
        pieces: list[str] = []
        while (yield from self._take_until(end_tag, pieces.append)):
            text = "".join(pieces)
            if _is_json(text):
                self._emit_arguments(text.strip())
                return True
            pieces.append(end_tag.strip())  # The tag was inside a JSON string.
        return False

    def _take_until(
        self, end: str, on_text: Callable[[str], None], min_chars: int = 0
    ) -> _Step[bool]:
        """Gives `on_text` the text before `end` as it arrives, and then drops `end`.

        A line break at the start of `end` is optional. The first `min_chars` characters are always
        text. Returns False if the text ends before `end` comes.
        """
        tag = end.lstrip()
        line_break = end.removesuffix(tag)
        while True:
            tag_start = self._buffer.find(tag, min_chars)
            if tag_start >= 0:
                break
            if self._text_ended:
                on_text(self._take(len(self._buffer)))
                return False
            text = self._take(certain_length(self._buffer, [tag]))
            on_text(text)
            min_chars = max(min_chars - len(text), 0)
            yield
        text = self._take(tag_start)
        self._take(len(tag))
        on_text(text[:min_chars] + text[min_chars:].removesuffix(line_break))
        return True

    def _match(self, delimiter: str) -> _Step[bool]:
        """Moves the cursor past a delimiter if that comes next, whitespace aside."""
        start = self._cursor
        for char in _without_whitespace(delimiter):
            yield from self._match_whitespace()
            if (yield from self._peek()) != char:
                self._cursor = start
                return False
            self._cursor += 1
        return True

    def _match_whitespace(self) -> _Step[None]:
        while (yield from self._peek()).isspace():
            self._cursor += 1

    def _drop(self, delimiter: str) -> _Step[None]:
        """Drops a delimiter if that comes next, or as much of it as came before the text ended."""
        if (yield from self._match(delimiter)):
            self._take(self._cursor)
        elif self._text_ended:
            rest = _without_whitespace(self._buffer)
            if _without_whitespace(delimiter).startswith(rest):
                self._take(len(self._buffer))

    def _drop_whitespace(self) -> _Step[None]:
        yield from self._match_whitespace()
        self._take(self._cursor)

    def _peek(self) -> _Step[str]:
        """Waits for the character at the cursor. Returns "" at the end of the text."""
        while self._cursor == len(self._buffer) and not self._text_ended:
            yield
        return self._buffer[self._cursor : self._cursor + 1]

    def _take(self, length: int) -> str:
        text = self._buffer[:length]
        self._buffer = self._buffer[length:]
        self._cursor = 0
        return text

    def _emit_string_piece(self, text: str) -> None:
        escaped = _to_json(text)[1:-1]
        self._emit_arguments(escaped)

    def _emit_arguments(self, text: str) -> None:
        if self._deltas:
            self._deltas[-1].arguments += text
        elif text:
            self._deltas.append(ToolCallDelta(None, text))


def _without_whitespace(text: str) -> str:
    return "".join(text.split())


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    except RecursionError:  # It nests too deeply to check, so the grammar is trusted.
        return True
    return True

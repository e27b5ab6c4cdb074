"""Finds tool calls that start with the function's name, as the text arrives."""

import json
import re
from collections.abc import Callable, Generator, Mapping
from typing import TypeVar

from ntx_gds.chat.reasoning import certain_length
from ntx_gds.protocol.tools.formats import Tags, ToolCallFormat
from ntx_gds.protocol.tools.json_parser import CallDelta, Nesting
from ntx_gds.protocol.tools.parameter_grammar import is_written_plainly
from ntx_gds.protocol.tools.parameters import Parameter, Parameters

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]  # yields when it needs more text

_NAME_CHAR = re.compile(r"[\w.:/-]")
_NUMBER = re.compile(r":\d+$")


class NamedCallParser:
    """What turns out not to be a call is content, unchanged. White space around the style's texts is optional.

    It looks ahead by moving `_at` through `_held`, and takes text from `_held` once it is sure of it.
    """

    def __init__(
        self, style: ToolCallFormat, schemas: Mapping[str, Parameters], enforced: bool
    ) -> None:
        self._style, self._schemas, self._enforced = style, schemas, enforced
        self._held, self._at, self._ended = "", 0, False
        self._content, self._calls = "", list[CallDelta]()
        self._reading = self._answer()

    def push(self, text: str) -> tuple[str, list[CallDelta]]:
        self._held += text
        next(self._reading, None)
        found = self._content, self._calls
        self._content, self._calls = "", []
        return found

    def finish(self) -> tuple[str, list[CallDelta]]:
        self._ended = True
        return self.push("")

    def _answer(self) -> Reading[None]:
        style = self._style
        while (yield from self._text_to_marker()):
            name = yield from self._head()
            if not name:
                self._content += self._take(self._at)
                continue
            while name:
                yield from self._call(name)
                name = (yield from self._head()) if style.opening else ""
            yield from self._drop(style.after)
            yield from self._drop_space()

    def _text_to_marker(self) -> Reading[bool]:
        marker = self._style.markers[0]
        while (start := self._held.find(marker)) < 0:
            self._content += self._take(
                len(self._held) if self._ended else certain_length(self._held, [marker])
            )
            if self._ended:
                return False
            yield
        self._content += self._take(len(self._held[:start].rstrip()))
        self._at = self._held.index(marker) + len(marker)
        return True

    def _head(self) -> Reading[str]:
        """The name of a call whose arguments come next. Or else nothing, and `_at` is where it was."""
        style, start, name = self._style, self._at, ""
        if (yield from self._pass(style.opening)):
            yield from self._pass(style.before_name)
            yield from self._pass_space()
            while _NAME_CHAR.match(char := (yield from self._peek())):
                name, self._at = name + char, self._at + 1
            yield from self._pass(style.after_name)
            name, end = _NUMBER.sub("", name) if style.numbered else name, self._at
            for follower in (
                style.tags.before_key if style.tags else "{",
                style.closing or style.after,
            ):
                if name and (yield from self._pass(follower)):
                    self._take(end)
                    return name
        self._at = start
        return ""

    def _call(self, name: str) -> Reading[None]:
        self._calls.append(CallDelta(name, ""))
        if self._style.tags:
            yield from self._tagged_arguments(
                self._style.tags, self._schemas.get(name) or Parameters({})
            )
        else:
            yield from self._json_arguments()
        yield from self._drop(self._style.closing)

    def _json_arguments(self) -> Reading[None]:
        yield from self._drop_space()
        if not self._held.startswith("{"):
            return self._write("{}")
        nesting = Nesting()
        while (end := nesting.end(self._held)) is None and not self._ended:
            self._write(self._take(len(self._held)))
            yield
        return self._write(self._take(end or len(self._held)))

    def _tagged_arguments(self, tags: Tags, parameters: Parameters) -> Reading[None]:
        """Arguments that the text leaves unfinished stay so."""
        self._write("{")
        comma = ""
        while (yield from self._pass(tags.before_key)):
            self._take(self._at)
            pieces: list[str] = []
            if not (yield from self._through(tags.after_key, pieces.append)):
                return
            key = "".join(pieces).strip()
            self._write(f"{comma}{_json(key)}: ")
            yield from self._drop(tags.before_value)
            if tags.before_value.endswith("\n") and (yield from self._peek()) == "\n":
                self._take(1)
            if not (yield from self._value(tags, parameters[key])):
                return
            comma = ", "
        self._write("}")

    def _value(self, tags: Tags, parameter: Parameter) -> Reading[bool]:
        """A string streams. Any other value waits for its end."""
        end, as_json = (
            tags.after_value.rstrip(),
            self._enforced and not is_written_plainly(parameter, tags),
        )
        least = parameter.lengths[0] if self._enforced and not as_json and parameter.lengths else 0
        if parameter.types == {"string"} and not as_json:
            self._write('"')
            closed = yield from self._through(
                end, lambda text: self._write(_json(text)[1:-1]), least
            )
            self._write('"' * closed)
            return closed
        pieces: list[str] = []
        while (yield from self._through(end, pieces.append, least)):
            text = "".join(pieces)
            if not as_json or _is_json(text):
                self._write(text.strip() if as_json else _json(parameter.value(text)))
                return True
            pieces.append(end.strip())  # it was inside a JSON string
        return False

    def _through(self, end: str, keep: Callable[[str], None], least: int = 0) -> Reading[bool]:
        """Keeps `least` characters or more, up to `end`, whose leading line break is optional. False if none came."""
        tag = end.lstrip()
        while (start := self._held.find(tag, least)) < 0:
            keep(
                text := self._take(
                    len(self._held) if self._ended else certain_length(self._held, [tag])
                )
            )
            least = max(least - len(text), 0)
            if self._ended:
                return False
            yield
        text = self._take(start + len(tag))[:start]
        keep(text[:least] + text[least:].removesuffix(end.removesuffix(tag)))
        return True

    def _pass(self, literal: str) -> Reading[bool]:
        """Moves past the literal, if it comes next."""
        start = self._at
        for char in "".join(literal.split()):
            yield from self._pass_space()
            if (yield from self._peek()) != char:
                self._at = start
                return False
            self._at += 1
        return True

    def _drop(self, literal: str) -> Reading[None]:
        """Takes the literal if it comes next, or as much of it as there was before the text ended."""
        if (yield from self._pass(literal)):
            self._take(self._at)
        elif self._ended and "".join(literal.split()).startswith("".join(self._held.split())):
            self._take(len(self._held))

    def _pass_space(self) -> Reading[None]:
        while (yield from self._peek()).isspace():
            self._at += 1

    def _drop_space(self) -> Reading[None]:
        yield from self._pass_space()
        self._take(self._at)

    def _peek(self) -> Reading[str]:
        """Empty at the end of the text."""
        while self._at == len(self._held) and not self._ended:
            yield
        return self._held[self._at : self._at + 1]

    def _take(self, length: int) -> str:
        text, self._held, self._at = self._held[:length], self._held[length:], 0
        return text

    def _write(self, arguments: str) -> None:
        if self._calls:
            self._calls[-1].arguments += arguments
        elif arguments:
            self._calls.append(CallDelta(None, arguments))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    except RecursionError:
        pass
    return True

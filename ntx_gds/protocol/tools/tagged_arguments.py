"""This module translates arguments that stand between tags into JSON.

    <parameter=city>                {"city":
    Oslo                            "Oslo"
    </parameter>
    <parameter=days>                , "days":
    3                               3
    </parameter>
    </function>                     }

Only the tool's schema tells that `3` is a number and not a string (see parameters.py). DSML
also says so itself, with the flag `string="false"`.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ntx_gds.protocol.part_writer import PartWriter
from ntx_gds.protocol.tools.formats import ArgumentTags, ToolCallFormat
from ntx_gds.protocol.tools.holds import Hold
from ntx_gds.protocol.tools.json_repair import JsonCopier, escape, repair_json
from ntx_gds.protocol.tools.parameter_grammar import is_written_raw
from ntx_gds.protocol.tools.parameters import Parameter, Parameters
from ntx_gds.protocol.tools.raw_values import RawValueReader
from ntx_gds.protocol.tools.text_reader import Step, TextReader, UnfinishedCallError
from ntx_gds.protocol.validation.body import parse_json

_MAX_KEY_CHARS = 256


class _Key(NamedTuple):
    """Holds what the tags before a value say."""

    name: str
    is_string: bool | None  # None means that no flag says.


class TaggedArgumentsParser:
    """Parses the arguments of one call that has been started.

    `is_enforced` says that the text follows the grammar of parameter_grammar.py, under which some
    strings are written as JSON.
    """

    def __init__(
        self,
        reader: TextReader,
        output: PartWriter,
        tool_format: ToolCallFormat,
        parameters: Parameters,
        *,
        is_enforced: bool,
        hold: Hold,
    ) -> None:
        assert tool_format.tags
        self._reader = reader
        self._output = output
        self._format = tool_format
        self._tags: ArgumentTags = tool_format.tags
        self._parameters = parameters
        self._is_enforced = is_enforced
        self._hold = hold
        self._keys: set[str] = set()

    def parse(self) -> Step[None]:
        """Reads up to the call's end tags, and finishes the call."""
        reader = self._reader
        self._output.add_arguments("{")
        while (yield from reader.match_tag(self._tags.before_key)):
            key = yield from self._read_key()
            if key is None or (key.name in self._keys and not self._is_enforced):
                raise UnfinishedCallError
            separator = ", " if self._keys else ""
            self._output.add_arguments(f'{separator}"{escape(key.name)}": ')
            self._keys.add(key.name)
            yield from self._parse_value(self._parameters[key.name], is_string=key.is_string)
        if not (yield from reader.look(self._has_no_more_arguments())):
            raise UnfinishedCallError
        self._output.finish_call()

    def _has_no_more_arguments(self) -> Step[bool]:
        """Tells whether the call is over. Without its last tag, only the turn's end shows that."""
        reader = self._reader
        has_call_end = yield from reader.match_end_tag(self._format.call_end)
        if (yield from reader.match_end_tag(self._format.after_calls)):
            return True
        if has_call_end and (yield from reader.at_end()) and reader.stop_string:
            return True
        if (yield from reader.match_any_tag([*self._format.markers, self._format.call_start])):
            return has_call_end or (yield from reader.wait_for_end())
        if not (yield from reader.wait_for_end()):
            return False
        return has_call_end or self._tags.before_key not in (yield from reader.read_rest())

    def _read_key(self) -> Step[_Key | None]:
        """Reads a key and the tags up to its value. Returns None if they are malformed."""
        reader = self._reader
        start = reader.position
        while not (yield from reader.match(self._tags.after_key)):
            char = yield from reader.peek()
            if not self._is_enforced:
                if char in ("\n", "<") and reader.since(start) in self._parameters.named:
                    break  # The key's end tag is missing.
                if reader.position - start > _MAX_KEY_CHARS:
                    return None
            if not char:
                return None
            yield from reader.read_char()
        key = reader.since(start).removesuffix(self._tags.after_key).strip()
        is_plausible = bool(key) and "\n" not in key and "<" not in key
        if not is_plausible and key not in self._parameters.named:
            return None

        is_string = None
        if (yield from reader.match_tag(self._tags.string_flag)):
            is_string = True
        elif (yield from reader.match_tag(self._tags.json_flag)):
            is_string = False
        has_value_tag = yield from reader.match_tag(self._tags.before_value)
        if self._tags.string_flag and not has_value_tag:
            return None
        if self._tags.before_value.endswith("\n"):
            yield from reader.match("\n")
        return _Key(key, is_string)

    def _sees_new_key(self) -> Step[bool]:
        reader = self._reader
        start = reader.position
        yield from reader.match_tag(self._tags.before_key)
        key = yield from self._read_key()
        has_value_tag = reader.since(start).endswith(self._tags.before_value.strip())
        reader.rewind(start)
        if key is None or key.name in self._keys or not has_value_tag:
            return False
        return key.name in self._parameters.named or not self._parameters.named

    def _parse_value(self, parameter: Parameter, *, is_string: bool | None) -> Step[None]:
        """Emits a value as JSON. One that can only be a string streams, and any other waits."""
        add_arguments = self._output.add_arguments
        lenient = not self._parameters.is_strict
        if is_string is None:
            is_json = not is_written_raw(parameter, self._tags, lenient=lenient)
            streams = parameter.types == {"string"}
        else:
            is_json = not is_string
            streams = is_string and "string" in parameter.types

        if self._is_enforced and is_json:
            yield from self._reader.read_space()
            yield from JsonCopier(self._reader, add_arguments).copy_value()
            yield from self._reader.match_tag(self._tags.after_value)
        elif streams:
            add_arguments('"')
            yield from self._read_raw_value(parameter, lambda text: add_arguments(escape(text)))
            add_arguments('"')
        else:
            pieces: list[str] = []
            yield from self._read_raw_value(parameter, pieces.append)
            value = _parse_text("".join(pieces), parameter, is_flagged_json=is_string is False)
            add_arguments(json.dumps(value, ensure_ascii=False))

    def _read_raw_value(self, parameter: Parameter, emit: Callable[[str], None]) -> Step[None]:
        value_reader = RawValueReader(
            self._reader, self._format, self._tags, self._sees_new_key, hold=self._hold
        )
        if self._is_enforced:
            yield from value_reader.read_enforced(emit, parameter)
        else:
            yield from value_reader.read(emit)


def _parse_text(text: str, parameter: Parameter, *, is_flagged_json: bool) -> Any:
    """Returns the value that raw text stands for. After the flag, quotes are JSON's own."""
    if is_flagged_json and text.startswith('"'):
        repaired = repair_json(text)
        if repaired is not None:
            return parse_json(repaired)
    return parameter.parse_value(text)

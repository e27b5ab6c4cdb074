"""This module parses arguments that are JSON, and calls that are one JSON object."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ntx_gds.protocol.part_writer import PartWriter
from ntx_gds.protocol.tools.json_repair import QUOTES, JsonCopier, repair_json
from ntx_gds.protocol.tools.names import resolve_name
from ntx_gds.protocol.tools.parameters import Parameters
from ntx_gds.protocol.tools.text_reader import Step, TextReader, UnfinishedCallError
from ntx_gds.protocol.validation.body import parse_json

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_OTHER_CALL_KEYS = ("name", "id", "type")
# One of these after the last brace shows that the brace stood in a string, or came too early.
_CONTINUATIONS = frozenset("\"'\\),:")


class JsonCallParser:
    """Parses the JSON of one call. `parameters` has an entry for each tool that is offered."""

    def __init__(
        self,
        reader: TextReader,
        output: PartWriter,
        parameters: Mapping[str, Parameters],
        end_tags: Sequence[str],
        copier_type: type[JsonCopier] = JsonCopier,
    ) -> None:
        self._reader = reader
        self._output = output
        self._parameters = parameters
        self._end_tags = end_tags
        self._copier_type = copier_type

    def parse_arguments(self) -> Step[None]:
        """Parses the arguments of a call that has been started, and finishes the call."""
        yield from self._copy_arguments()
        yield from self._finish_call()

    def parse_call(self, *, is_marked: bool) -> Step[bool]:
        """Parses `{"name": ..., "arguments": ...}`. Returns False if the object is no call.

        The arguments stream if the name comes before them. An object that no marker announces must
        name an offered tool, and have no keys but those of a call.
        """
        members: dict[str, Any] = {}
        yield from self._reader.match("{")
        try:
            key = yield from self._read_key()
            while key is not None and not (key in _ARGUMENT_KEYS and "name" in members):
                members[key] = yield from self._read_value()
                key = yield from self._read_key()
        except UnfinishedCallError:
            return False

        name = members.get("name")
        if not name or not isinstance(name, str):
            return False
        name = resolve_name(name, self._parameters)
        has_only_call_keys = members.keys() <= {*_OTHER_CALL_KEYS, *_ARGUMENT_KEYS}
        if not name or not (is_marked or (name in self._parameters and has_only_call_keys)):
            return False
        if key is None:
            return (yield from self._add_unstreamed_call(name, members))

        self._output.start_call(name)
        yield from self._copy_arguments()
        yield from self._skip_other_members(name)
        yield from self._finish_call()
        yield from self._reader.match_tag("}")
        return True

    def _add_unstreamed_call(self, name: str, members: dict[str, Any]) -> Step[bool]:
        """Adds a call whose arguments came before its name, stand beside it, or are absent."""
        reader = self._reader
        is_closed = yield from reader.match_tag("}")
        if not is_closed and (yield from self._is_at_call_end()):
            is_closed = yield from reader.wait_for_end()
        if not is_closed:
            return False
        given = [members[key] for key in _ARGUMENT_KEYS if key in members]
        beside_name = {key: value for key, value in members.items() if self._is_argument(name, key)}
        self._output.start_call(name)
        self._add_decoded_arguments(given[0] if given else beside_name)
        self._output.finish_call()
        return True

    def _is_argument(self, name: str, key: str) -> bool:
        if key not in _OTHER_CALL_KEYS:
            return True
        return key != "name" and self._declares(name, key)

    def _declares(self, name: str, key: str) -> bool:
        return name in self._parameters and key in self._parameters[name].named

    def _copy_arguments(self) -> Step[None]:
        yield from self._reader.read_space()
        if (yield from self._reader.peek()) == "{":
            yield from self._copier(self._output.add_arguments).copy_without_last_bracket()
        else:
            self._add_decoded_arguments((yield from self._read_value()))

    def _add_decoded_arguments(self, value: object) -> None:
        """Adds arguments that are an object, a string that holds one, or empty."""
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        arguments = "{}" if text.strip() in ("", "null", "[]") else repair_json(text)
        if arguments is None or not arguments.startswith("{"):
            raise UnfinishedCallError
        self._output.add_arguments(arguments.removesuffix("}"))

    def _skip_other_members(self, name: str) -> Step[None]:
        """Skips keys such as `id`. A parameter among them means that the arguments lack it."""
        reader = self._reader
        if (yield from reader.look(reader.match_tag('} , "'))):  # That is one brace too many.
            yield from reader.match_tag("}")
        while True:
            key = ""
            try:
                next_key = yield from self._read_key()
                if next_key is None:
                    return
                key = next_key
                yield from self._read_value()
            except UnfinishedCallError:
                if not (yield from reader.at_end()) or reader.ended_turn:
                    raise
            if key not in _OTHER_CALL_KEYS and self._declares(name, key):
                raise UnfinishedCallError

    def _finish_call(self) -> Step[None]:
        reader = self._reader
        ends_list_item = yield from reader.look(reader.match_any_tag([", {", ", ]"]))
        if (yield from reader.peek()) in _CONTINUATIONS and not ends_list_item:
            raise UnfinishedCallError
        self._output.finish_call()

    def _read_key(self) -> Step[str | None]:
        """Reads a member up to its value. Returns None if no member comes next."""
        reader = self._reader
        start = reader.position
        follows_comma = yield from reader.match_tag(",")
        yield from reader.read_space()
        char = yield from reader.peek()
        if char not in QUOTES:
            is_trailing_comma = follows_comma and char in ("}", "")
            if not is_trailing_comma:
                reader.rewind(start)
            return None
        key: str = yield from self._read_value()
        if not (yield from reader.match_tag(":")):
            raise UnfinishedCallError
        return key

    def _read_value(self) -> Step[Any]:
        pieces: list[str] = []
        yield from self._reader.read_space()
        yield from self._copier(pieces.append).copy_value()
        return parse_json("".join(pieces))

    def _is_at_call_end(self) -> Step[bool]:
        reader = self._reader
        if (yield from reader.at_end()):
            return True
        return (yield from reader.look(reader.match_any_tag(["]", *self._end_tags])))

    def _copier(self, emit: Callable[[str], None]) -> JsonCopier:
        return self._copier_type(self._reader, emit, self._end_tags)

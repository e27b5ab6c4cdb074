"""This module parses a run of tool calls, in any format but Harmony.

It follows the layout of a `ToolCallFormat`, in which it takes every delimiter as optional. So it
knows a call by what comes together: a marker or an offered tool's name, and then arguments or an
end tag. White space is optional in and around the delimiters.
"""

import re

from ntx_gds.protocol.part_writer import PartWriter
from ntx_gds.protocol.tools.formats import END_MARKER
from ntx_gds.protocol.tools.gemma_values import GemmaCopier
from ntx_gds.protocol.tools.holds import Hold
from ntx_gds.protocol.tools.json_calls import JsonCallParser
from ntx_gds.protocol.tools.json_repair import JsonCopier
from ntx_gds.protocol.tools.names import MAX_NAME_CHARS, NAME_CHAR, resolve_name
from ntx_gds.protocol.tools.parameters import Parameters
from ntx_gds.protocol.tools.tagged_arguments import TaggedArgumentsParser
from ntx_gds.protocol.tools.text_reader import Step, TextReader
from ntx_gds.protocol.tools.tool_choice import ToolConfig

_TAG = re.compile(r"""<[^>]*>|\[\w+]|```|\w+|[">]""")
_CALL_NUMBER = re.compile(r":\d+$")
_JSON_SEPARATORS = (",", ";", "}")


class CallParser:
    """Parses calls that follow each other, and writes them to `output`.

    No grammar has enforced a call that is under a `hold`.

    Attributes:
        has_end_tag: The latest call is followed by one of the format's end tags.
        has_json_arguments: The latest call has arguments that the model wrote as JSON.
    """

    def __init__(
        self, reader: TextReader, tools: ToolConfig, output: PartWriter, *, hold: Hold
    ) -> None:
        self.has_end_tag = False
        self.has_json_arguments = False
        self._reader = reader
        self._tools = tools
        self._format = tools.format
        self._output = output
        self._hold = hold
        self._in_section = False  # A marker has opened a list of calls, which has not ended.
        self._call_end_tags = _TAG.findall(self._format.call_end)
        self._end_tags = [*self._call_end_tags, *_TAG.findall(self._format.after_calls), END_MARKER]
        tags_after_json = [*self._end_tags, *self._format.markers]
        if not self._format.is_json:
            tags_after_json.append(self._format.call_start)
        copier_type = GemmaCopier if self._format.has_gemma_syntax else JsonCopier
        self._json = JsonCallParser(reader, output, tools.parameters, tags_after_json, copier_type)

    def parse(self) -> Step[bool]:
        """Returns False, and stays where it was, if no call comes next.

        Raises `UnfinishedCallError` if a call that it has started cannot be finished.
        """
        has_calls = False
        while (yield from self._parse_call()):
            has_calls = True
            yield from self._skip_end_tags()
        return has_calls

    def _parse_call(self) -> Step[bool]:
        reader = self._reader
        start = reader.position
        has_marker = yield from reader.match_any_tag(self._format.markers)
        yield from reader.match_any_tag(self._format.markers)  # Models sometimes write it twice.
        self._in_section |= has_marker

        # A model of any family may fall back on JSON after its marker.
        if (has_marker or self._format.is_json) and (yield from self._match_up_to_object()):
            is_call = yield from self._json.parse_call(is_marked=self._in_section)
            self.has_json_arguments |= is_call
        elif self._format.is_json:
            is_call = False
        else:
            is_call = yield from self._parse_named_call(has_marker=has_marker)
        if not is_call:
            self._output.has_cut_header = has_marker and (yield from reader.at_end())
            reader.rewind(start)
        return is_call

    def _match_up_to_object(self) -> Step[bool]:
        reader = self._reader
        if not (yield from reader.look(reader.match_any_tag(["{", "[ {"]))):
            return False
        yield from reader.match_tag("[")
        yield from reader.read_space()
        return True

    def _parse_named_call(self, *, has_marker: bool) -> Step[bool]:
        reader = self._reader
        tool_format = self._format
        has_start = yield from reader.match_tag(tool_format.call_start)
        is_marked = has_marker or (has_start and self._in_section)
        name = yield from self._read_name()
        is_offered = name in self._tools.parameters
        if not name or not (
            is_offered or (is_marked and (has_start or not tool_format.call_start))
        ):
            return False

        name_end = reader.position
        for tag in _TAG.findall(tool_format.after_name):
            yield from reader.match_tag(tag)
        has_separator = reader.position > name_end
        if not (has_marker or has_start or has_separator or tool_format.tags):
            return False

        argument_starts = [tool_format.tags.before_key] if tool_format.tags else ["{"]
        if has_separator and not tool_format.tags:
            argument_starts += ['"', "null"]
        has_arguments = yield from reader.look(reader.match_any_tag(argument_starts))
        if not has_arguments:
            is_announced = is_offered and (has_marker or has_start)
            if not (yield from reader.look(self._match_empty_end(is_announced=is_announced))):
                return False

        self._output.start_call(name)
        self.has_json_arguments = has_arguments and not tool_format.tags
        if tool_format.tags:
            yield from self._parse_tagged_arguments(name, is_marked=is_marked)
        elif has_arguments:
            yield from self._json.parse_arguments()
        else:
            self._output.add_arguments("{")
            self._output.finish_call()
        return True

    def _read_name(self) -> Step[str]:
        """Reads a function's name, and any number or id that the model has given the call."""
        reader = self._reader
        if not self._format.numbered:  # Then the text before the name is more than its prefix.
            yield from reader.match_tag(self._format.before_name)
        yield from reader.read_space()
        name = yield from reader.read_while(NAME_CHAR.match, limit=MAX_NAME_CHARS)
        if self._format.numbered:
            name = _CALL_NUMBER.sub("", name).removeprefix(self._format.before_name)
        if (yield from reader.match_tag(self._format.before_id)):
            yield from reader.read_while(NAME_CHAR.match, limit=MAX_NAME_CHARS)
        return resolve_name(name, self._tools.parameters)

    def _match_empty_end(self, *, is_announced: bool) -> Step[bool]:
        """Tells a call without arguments from prose, by the end that must follow its name."""
        reader = self._reader
        for tag in self._end_tags:
            if tag.startswith("<") and (yield from reader.match_end_tag(tag)):
                return True
        if not is_announced:
            return False
        if (yield from reader.match_any_tag(self._format.markers)) or (yield from reader.at_end()):
            return (yield from reader.wait_for_end())
        return False

    def _parse_tagged_arguments(self, name: str, *, is_marked: bool) -> Step[None]:
        parser = TaggedArgumentsParser(
            self._reader,
            self._output,
            self._format,
            self._tools.parameters.get(name) or Parameters({}),
            is_enforced=self._tools.constrained and is_marked and self._hold is Hold.NONE,
            hold=self._hold,
        )
        yield from parser.parse()

    def _skip_end_tags(self) -> Step[None]:
        """Skips what ends a call and its section, also if that is doubled or cut off."""
        reader = self._reader
        self.has_end_tag = False
        while self.has_json_arguments and (yield from reader.match_any_tag(_JSON_SEPARATORS)):
            pass
        for tag in self._call_end_tags:
            self.has_end_tag |= yield from reader.match_tag(tag)

        section_ends = [self._format.after_calls, END_MARKER]
        if self.has_json_arguments:
            section_ends.append("]")
        while (yield from reader.match_any_tag(section_ends)):
            self.has_end_tag = True
            self._in_section = False
        for tag in self._end_tags:
            if tag.startswith("<"):  # Backticks may as well be the text's.
                yield from reader.match_cut_tag(tag)

"""This module parses the labelled text of a `HarmonyStream`, in which a call is a message."""

from collections.abc import Mapping

from ntx_gds.chat.harmony import (
    ARGUMENTS,
    FUNCTIONS,
    LABELS,
    MESSAGE_SEPARATOR,
    NAME,
    HarmonySplitter,
)
from ntx_gds.protocol.part_writer import PartWriter
from ntx_gds.protocol.tools.json_calls import JsonCallParser
from ntx_gds.protocol.tools.names import resolve_name
from ntx_gds.protocol.tools.parameters import Parameters
from ntx_gds.protocol.tools.text_reader import Step, TextReader, UnfinishedCallError


class HarmonyParser:
    """Writes an answer's messages to `output`. `parameters` has an entry for each offered tool."""

    def __init__(
        self,
        reader: TextReader,
        splitter: HarmonySplitter,
        parameters: Mapping[str, Parameters],
        output: PartWriter,
    ) -> None:
        self._reader = reader
        self._splitter = splitter
        self._parameters = parameters
        self._output = output

    def parse(self) -> Step[None]:
        """Parses the whole answer. It returns early after a call that cannot be finished."""
        reader = self._reader
        while (yield from reader.peek()):
            if (yield from reader.match(NAME)):
                try:
                    yield from self._parse_addressed_message()
                except UnfinishedCallError:
                    return
                continue
            text = (yield from reader.read_char()) + reader.read_available(LABELS)
            self._output.add(*self._splitter.push(text))

    def _parse_addressed_message(self) -> Step[None]:
        reader = self._reader
        recipient = yield from self._read_up_to_label()
        name = resolve_name(recipient, self._parameters)
        is_offered = name in self._parameters
        if not (yield from reader.match(ARGUMENTS)):  # The text has ended in the header.
            if is_offered and reader.ended_turn:
                self._output.add_whole_call(name, "{}")
            return

        yield from reader.read_space()
        char = yield from reader.peek()
        is_empty = not char or char in LABELS
        # A built-in tool, such as `python`, may have the name of an offered one, but takes no JSON.
        is_function = recipient.startswith(FUNCTIONS) or (is_offered and (is_empty or char == "{"))
        if not name or not is_function:
            yield from self._add_as_reasoning()
            return

        self._output.start_call(name)
        if not is_empty:
            parser = JsonCallParser(reader, self._output, self._parameters, list(LABELS))
            yield from parser.parse_arguments()
            yield from self._read_up_to_label()
        elif char or reader.ended_turn:
            self._output.add_arguments("{")
            self._output.finish_call()

    def _add_as_reasoning(self) -> Step[None]:
        text = yield from self._read_up_to_label()
        has_reasoning = any(part.kind == "reasoning" for part in self._output.parts)
        self._output.add_reasoning(MESSAGE_SEPARATOR + text if has_reasoning and text else text)

    def _read_up_to_label(self) -> Step[str]:
        return (yield from self._reader.read_while(lambda char: char not in LABELS))

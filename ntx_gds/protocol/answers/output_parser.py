"""An output parser splits the text of a chat answer into reasoning, text and tool calls.

    <think>Hm.</think>Let me look.<tool_call>{"name": "ping", "arguments": {}}</tool_call>

gives the reasoning `Hm.`, the text `Let me look.` and a call of `ping`. The parts are the same
however the text is cut into pieces. The modules under tools/ do the work:

    call_finder        decides by where a call stands whether the model means it
      call_parser      reads the delimiters and names of one format
        json_calls, json_repair            read arguments that are JSON
        tagged_arguments, raw_values       read arguments that stand between tags
    harmony_calls      takes the place of the first two for gpt-oss
"""

from ntx_gds.chat.harmony import HarmonySplitter
from ntx_gds.chat.reasoning import ReasoningSplitter, ReplySplitter
from ntx_gds.protocol.events import Event, Part
from ntx_gds.protocol.part_writer import PartWriter
from ntx_gds.protocol.tools.call_finder import CallFinder, GrammarCheck
from ntx_gds.protocol.tools.harmony_calls import HarmonyParser
from ntx_gds.protocol.tools.text_reader import Step, TextReader
from ntx_gds.protocol.tools.tool_choice import ToolConfig


class OutputParser:
    """Parses one answer as it arrives. Without `tools`, what looks like a call is text."""

    def __init__(
        self, splitter: ReplySplitter, tools: ToolConfig | None, grammar: GrammarCheck | None = None
    ) -> None:
        self._reader = TextReader()
        self._output = PartWriter(may_call=tools is not None)
        if isinstance(splitter, HarmonySplitter):
            parameters = tools.parameters if tools else {}
            self._steps = HarmonyParser(self._reader, splitter, parameters, self._output).parse()
        elif tools:
            assert isinstance(splitter, ReasoningSplitter)
            self._steps = CallFinder(self._reader, splitter, tools, self._output, grammar).parse()
        else:
            self._steps = self._split(splitter)

    @property
    def parts(self) -> list[Part]:
        """Gives the parts that the events so far have told of."""
        return self._output.parts

    @property
    def has_cut_header(self) -> bool:
        """Tells whether the text ends with the start of a call, which has been given as text."""
        return self._output.has_cut_header

    def push(self, text: str) -> list[Event]:
        """Takes new text. Returns the events that have become certain."""
        self._reader.append(text)
        next(self._steps, None)
        return self._output.take_events()

    def finish(
        self, *, ended_turn: bool, stop_string: str = "", was_reasoning_cut: bool = False
    ) -> list[Event]:
        """Returns the last events. Missing ends are supplied only if the model `ended_turn`."""
        self._reader.complete(
            ended_turn=ended_turn, stop_string=stop_string, was_reasoning_cut=was_reasoning_cut
        )
        next(self._steps, None)
        self._output.finish()
        return self._output.take_events()

    def _split(self, splitter: ReplySplitter) -> Step[None]:
        while (yield from self._reader.peek()):
            self._output.add(*splitter.push(self._reader.read_available("")))
        self._output.add(*splitter.finish())

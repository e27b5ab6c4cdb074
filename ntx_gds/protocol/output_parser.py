"""An output parser splits a chat choice's text into reasoning, content and tool calls.

For most models there are two stages. The reasoning splitter takes off the `<think>` block, and a
tool-call parser then searches the rest. So a call inside the reasoning is not a call.

    <think>Hm.</think>Let me look.<tool_call>{"name": "ping", "arguments": {}}</tool_call>

gives the reasoning `Hm.`, the content `Let me look.` and a call of `ping`. Harmony needs no
tool-call parser, because each of its messages has a header that says what it is.
"""

from typing import Protocol

from ntx_gds.chat.harmony import ARGUMENTS, NAME, REASONING, HarmonySplitter
from ntx_gds.chat.reasoning import ReplySplitter
from ntx_gds.protocol.tools.json_parser import JsonCallParser
from ntx_gds.protocol.tools.streaming import ToolCallDelta, ToolCallParser
from ntx_gds.protocol.tools.tagged_parser import TaggedCallParser
from ntx_gds.protocol.tools.tool_choice import ToolConfig


class OutputParser(Protocol):
    """Parses the text of one chat choice as it arrives."""

    def parse(self, text: str, final: bool) -> tuple[str, str, list[ToolCallDelta]]:
        """Takes new text. Returns the reasoning, content and tool calls that have become certain.

        `final` says that the text has ended, so nothing may be held back any longer.
        """


def make_output_parser(splitter: ReplySplitter, tools: ToolConfig | None) -> OutputParser:
    """Makes the parser for one choice. Without `tools`, text that looks like a call is content."""
    if isinstance(splitter, HarmonySplitter):
        return _HarmonyOutputParser(splitter)
    call_parser = _make_call_parser(tools) if tools else None
    return _TextOutputParser(splitter, call_parser)


def _make_call_parser(tools: ToolConfig) -> ToolCallParser:
    if not tools.format.is_json:
        return TaggedCallParser(tools.format, tools.parameters, constrained=tools.constrained)
    unmarked_names: set[str] = set()
    if tools.marker_optional:
        unmarked_names = {function.name for function in tools.functions}
    return JsonCallParser(tools.format, unmarked_names)


class _TextOutputParser:
    def __init__(self, splitter: ReplySplitter, call_parser: ToolCallParser | None) -> None:
        self._splitter = splitter
        self._call_parser = call_parser

    def parse(self, text: str, final: bool) -> tuple[str, str, list[ToolCallDelta]]:
        reasoning, content = self._splitter.push(text)
        if final:
            last_reasoning, last_content = self._splitter.finish()
            reasoning += last_reasoning
            content += last_content
        if self._call_parser is None:
            return reasoning, content, []

        content, deltas = self._call_parser.push(content)
        if final:
            last_content, last_deltas = self._call_parser.finish()
            content += last_content
            deltas += last_deltas
        return reasoning, content, deltas


class _HarmonyOutputParser:
    def __init__(self, splitter: HarmonySplitter) -> None:
        self._splitter = splitter

    def parse(self, text: str, final: bool) -> tuple[str, str, list[ToolCallDelta]]:
        reasoning = ""
        content = ""
        deltas = []
        for label, part in self._splitter.parts(text):
            if label == REASONING:
                reasoning += part
            elif label == NAME:
                deltas.append(ToolCallDelta(part, ""))
            elif label == ARGUMENTS:
                deltas.append(ToolCallDelta(None, part))
            else:
                content += part
        return reasoning, content, deltas

"""Reads a chat answer's text as reasoning, content and calls."""

from typing import Protocol

from ntx_gds.chat.harmony import ARGUMENTS, CONTENT, NAME, REASONING, HarmonySplitter
from ntx_gds.chat.reasoning import Splitter
from ntx_gds.protocol.tools.json_parser import CallDelta, CallParser
from ntx_gds.protocol.tools.tagged_parser import NamedCallParser
from ntx_gds.protocol.tools.tool_choice import ToolConfig


class Reader(Protocol):
    def read(self, text: str, final: bool) -> tuple[str, str, list[CallDelta]]:
        """The reasoning, the content and the calls that are now certain."""


def reader_for(splitter: Splitter, tools: ToolConfig | None) -> Reader:
    if isinstance(splitter, HarmonySplitter):
        return _ChannelReader(splitter)
    return _TextReader(splitter, _parser_for(tools) if tools else None)


def _parser_for(tools: ToolConfig) -> CallParser | NamedCallParser:
    if tools.style.in_json:
        return CallParser(tools.style, {each.name for each in tools.functions if tools.bare})
    return NamedCallParser(tools.style, tools.parameters, tools.enforced)


class _TextReader:
    def __init__(self, splitter: Splitter, parser: CallParser | NamedCallParser | None) -> None:
        self._splitter, self._parser = splitter, parser

    def read(self, text: str, final: bool) -> tuple[str, str, list[CallDelta]]:
        reasoning, content = self._splitter.push(text)
        if final:
            last_reasoning, last_content = self._splitter.finish()
            reasoning, content = reasoning + last_reasoning, content + last_content
        if self._parser is None:
            return reasoning, content, []
        content, calls = self._parser.push(content)
        last_content, last_calls = self._parser.finish() if final else ("", [])
        return reasoning, content + last_content, calls + last_calls


class _ChannelReader:
    def __init__(self, splitter: HarmonySplitter) -> None:
        self._splitter = splitter

    def read(self, text: str, final: bool) -> tuple[str, str, list[CallDelta]]:
        texts, calls = {REASONING: "", CONTENT: ""}, []
        for kind, part in self._splitter.parts(text):
            if kind in (NAME, ARGUMENTS):
                calls.append(CallDelta(part, "") if kind == NAME else CallDelta(None, part))
            else:
                texts[kind] += part
        return texts[REASONING], texts[CONTENT], calls

"""A chat answer turns the text of one generation into the neutral event stream."""

from ntx_gds.chat.reasoning import ReplySplitter
from ntx_gds.protocol.answers.output_parser import OutputParser
from ntx_gds.protocol.events import Ending, Event, Part, PartKind
from ntx_gds.protocol.tools.call_finder import GrammarCheck
from ntx_gds.protocol.tools.tool_choice import ToolConfig
from ntx_gds.sampling.grammar import GrammarMatcher
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.tokenizer.tokenizer import Tokenizer


class ChatAnswer:
    """Parses a generation's output as it grows. Use it between passes, never during one.

    Attributes:
        tokenizer: The generation is decoded with this one, which shows the format's tags.
        parts: These hold everything that `read_events` has returned so far.
        ending: This is None until `read_events` has returned the last event.
    """

    def __init__(
        self,
        generation: GenerationRequest,
        tokenizer: Tokenizer,
        splitter: ReplySplitter,
        tools: ToolConfig | None,
        matcher: GrammarMatcher | None,
    ) -> None:
        self.generation = generation
        self.tokenizer = tokenizer
        self.ending: Ending | None = None
        grammar = GrammarCheck(matcher, tokenizer) if matcher else None
        self._parser = OutputParser(splitter, tools, grammar)
        self.parts = self._parser.parts

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    @property
    def is_cut_short(self) -> bool:
        """Tells whether a limit, a stop string or a malformed call left the answer unfinished."""
        return self.ending in ("max_tokens", "context", "cut_by_stop_string", "malformed_call")

    @property
    def is_json_cut_short(self) -> bool:
        """Tells whether the answer was to be JSON or has tool calls, and is not whole."""
        has_call = bool(self.calls) or self._parser.has_cut_header
        return self.is_cut_short and (self.generation.is_structured or has_call)

    def text_of(self, kind: PartKind) -> str:
        """Joins the text of all the parts of one kind."""
        return "".join(part.text for part in self.parts if part.kind == kind)

    def read_events(self) -> list[Event]:
        """Returns the events that are new since the last call."""
        if self.ending:
            return []
        generation = self.generation
        events = self._parser.push(generation.read_text())
        if generation.finished:
            stop_string = generation.stop_string or ""
            ended_turn = generation.cut_short_by is None and not stop_string
            events += self._parser.finish(
                ended_turn=ended_turn,
                stop_string=stop_string,
                was_reasoning_cut=generation.was_reasoning_cut,
            )
            self.ending = self._find_ending()
        return events

    def _find_ending(self) -> Ending:
        limit = self.generation.cut_short_by
        if limit == "max_tokens" or limit == "context":
            return limit
        if self.generation.stop_string and self._parser.has_cut_header:
            return "cut_by_stop_string"
        calls = self.calls
        if calls and calls[-1].is_whole:
            return "tool_calls"
        if calls:
            return "cut_by_stop_string" if self.generation.stop_string else "malformed_call"
        if limit == "stop_string":
            return "cut_by_stop_string"
        return "stop_string" if self.generation.stop_string else "end_of_turn"

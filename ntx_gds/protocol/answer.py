"""A chat answer turns the text of one generation into the neutral event stream."""

from ntx_gds.protocol.events import Ending, Event, Part, PartEnded, PartGrew, PartKind, PartStarted
from ntx_gds.protocol.output_parser import OutputParser
from ntx_gds.protocol.tools.formats import ToolCallFormat
from ntx_gds.protocol.tools.streaming import JsonObjectScanner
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
        parser: OutputParser,
        tool_format: ToolCallFormat | None,
    ) -> None:
        self.generation = generation
        self.tokenizer = tokenizer
        self.parts: list[Part] = []
        self.ending: Ending | None = None
        self._parser = parser
        self._tool_format = tool_format
        self._unparsed_text = ""  # This is the whole answer, as the model wrote it.

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    @property
    def is_cut_short(self) -> bool:
        """Tells whether a limit or a stop string ended the answer before it was whole."""
        return self.ending in ("max_tokens", "context", "cut_by_stop_string")

    @property
    def is_json_cut_short(self) -> bool:
        """Tells whether the answer was to be JSON or has tool calls, and is not whole."""
        return self.is_cut_short and (self.generation.is_structured or bool(self.calls))

    def text_of(self, kind: PartKind) -> str:
        """Joins the text of all the parts of one kind."""
        return "".join(part.text for part in self.parts if part.kind == kind)

    def read_events(self) -> list[Event]:
        """Returns the events that are new since the last call."""
        if self.ending:
            return []
        text = self.generation.read_text()
        self._unparsed_text += text
        reasoning, content, call_deltas = self._parser.parse(text, self.generation.finished)

        events = self._add_text("reasoning", reasoning) + self._add_text("text", content)
        for delta in call_deltas:
            if delta.name is not None:
                events += self._start(Part("call", delta.name))
            events += self._grow(delta.arguments)
        if self.generation.finished:
            if self.parts and self.parts[-1].kind == "call":
                self.parts[-1].is_whole = self._is_last_call_whole()
            self.ending = self._find_ending()
            events += self._end_last_part()
        return events

    def _add_text(self, kind: PartKind, text: str) -> list[Event]:
        if not text:
            return []
        continues_last_part = self.parts and self.parts[-1].kind == kind
        events = [] if continues_last_part else self._start(Part(kind))
        return events + self._grow(text)

    def _start(self, part: Part) -> list[Event]:
        events = self._end_last_part()
        self.parts.append(part)
        return [*events, PartStarted(part)]

    def _grow(self, text: str) -> list[Event]:
        if not text:
            return []
        self.parts[-1].text += text
        return [PartGrew(self.parts[-1], text)]

    def _end_last_part(self) -> list[Event]:
        return [PartEnded(self.parts[-1])] if self.parts else []

    def _is_last_call_whole(self) -> bool:
        """A stop string such as `</tool_call>` comes after the arguments, and does no harm."""
        if JsonObjectScanner().find_end(self.parts[-1].text) is None:
            return False
        stop_string = self.generation.stop_string
        if stop_string is None or self._tool_format is None:
            return True
        return not self._tool_format.stops_between_arguments(self._unparsed_text, stop_string)

    def _find_ending(self) -> Ending:
        limit = self.generation.cut_short_by
        if limit == "max_tokens" or limit == "context":
            return limit
        calls = self.calls
        if calls:
            is_cut = self.generation.stop_string and not calls[-1].is_whole
            return "cut_by_stop_string" if is_cut else "tool_calls"
        if limit == "stop_string":
            return "cut_by_stop_string"
        return "stop_string" if self.generation.stop_string else "end_of_turn"

"""This module finds the tool calls in an answer's text, in any format but Harmony.

Where a call stands decides how much it must show, since a model also drafts and quotes calls:

    after a marker, or a bare `<function=` that starts a line    It streams at once.
    after a marker in a sentence, or after a backtick            It must be closed and end a line.
    in reasoning, in a code block, or with no marker             It must also end the turn.

In the last two cases the call is held: it is parsed aside, and is text if it fails the test.
A grammar does not see such a call as one, so a strict tool's arguments are checked afterwards.
"""

import re
from typing import NamedTuple

from ntx_gds.chat.reasoning import ReasoningSplitter
from ntx_gds.protocol.events import Part
from ntx_gds.protocol.part_writer import PartWriter
from ntx_gds.protocol.tools.call_parser import CallParser
from ntx_gds.protocol.tools.code_spans import CodeTracker
from ntx_gds.protocol.tools.holds import Hold
from ntx_gds.protocol.tools.text_reader import Step, TextReader, UnfinishedCallError
from ntx_gds.protocol.tools.tool_choice import ToolConfig
from ntx_gds.sampling.grammar import GrammarMatcher
from ntx_gds.tokenizer.tokenizer import Tokenizer

_CONTEXT_CHARS = 16  # This much of the text before a call shows where the call stands.
_MID_SENTENCE = re.compile(r"""(?:[^\s.!?>\]。！？] +|["'“(])\Z""")
_INDENTED_OR_QUOTED = re.compile(r"\n(?: {4,}|\t+|> *)\Z")
_BARE_JSON_STARTS = ('{ "name"', '[ { "name"')


class GrammarCheck(NamedTuple):
    """Holds the grammar under which an answer is generated."""

    matcher: GrammarMatcher
    tokenizer: Tokenizer

    def accepts(self, answer: str) -> bool:
        return self.matcher.accepts(self.tokenizer.encode(answer, add_bos=False))

    def accepts_as_text(self, answer: str) -> bool:
        """Tells whether the answer is whole, if it spells out any control token's name."""
        token_ids = self.tokenizer.encode(answer, add_bos=False, parse_special=False)
        return self.matcher.accepts(token_ids)


class CallFinder:
    """Writes an answer's reasoning, text and calls to `output`."""

    def __init__(
        self,
        reader: TextReader,
        splitter: ReasoningSplitter,
        tools: ToolConfig,
        output: PartWriter,
        grammar: GrammarCheck | None,
    ) -> None:
        self._reader = reader
        self._splitter = splitter
        self._closing_tag = splitter.tags.closing
        self._tools = tools
        self._format = tools.format
        self._output = output
        self._grammar = grammar
        # Such an answer is either calls or one value, whose strings hold no calls.
        self._is_structured = grammar is not None and not grammar.matcher.allows_free_text
        self._code = CodeTracker()
        self._has_text = False
        self._calls_end = 0  # The latest calls ended at this position.

        tags = [*self._format.markers, self._format.call_start]
        if self._format.is_json:
            tags.append("[")
        self._first_chars = {tag[0] for tag in tags if tag}
        # A call may also start after one of these, which end a line or a reasoning tag.
        self._last_chars = {"\n", self._closing_tag[-1]}

    def parse(self) -> Step[None]:
        """Parses the whole answer. It returns early after a call that cannot be finished."""
        reader = self._reader
        stop_chars = self._first_chars | self._last_chars
        while True:
            char = yield from reader.peek()
            if not char:
                self._write(*self._splitter.finish())
                return
            may_start_call = char in self._first_chars or (char.isalnum() and self._starts_line())
            try:
                if may_start_call and (yield from self._parse_calls()):
                    continue
            except UnfinishedCallError:
                return
            text = yield from reader.read_char()
            if text not in self._last_chars:
                text += reader.read_available(stop_chars)
            self._add_text(text)

    @property
    def _in_reasoning(self) -> bool:
        return self._splitter.part == "reasoning"

    def _parse_calls(self) -> Step[bool]:
        """Parses any calls that start here. Returns True if it has moved on."""
        reader = self._reader
        if self._splitter.part is None and reader.behind(1).strip():
            start = reader.since(0).lstrip() + (yield from reader.peek())
            if self._splitter.tags.opening.startswith(start):
                return False
            self._write(*self._splitter.end_reasoning())  # It only looked like the opening tag.
        in_reasoning = self._in_reasoning
        if self._is_structured and (in_reasoning or self._has_text):
            return False
        in_code = self._is_in_code()

        if (yield from reader.look(reader.match_any_tag(self._format.markers))):
            if self._tools.constrained and not in_reasoning and self._grammar_starts_call():
                return (yield from self._stream_calls())
            if self._tools.constrained or in_reasoning or self._is_in_block():
                return (yield from self._hold_calls(Hold.UNTIL_TURN_ENDS, is_marked=True))
            if in_code or self._is_mid_sentence():
                return (yield from self._hold_calls(Hold.UNTIL_CLOSED, is_marked=True))
            return (yield from self._stream_calls())

        if self._tools.marker_optional and not self._has_text and not in_reasoning:
            return (yield from self._stream_calls())
        if in_code or self._is_structured or not (yield from self._sees_bare_start()):
            return False
        needs_check = in_reasoning or self._tools.constrained or self._format.is_json
        if self._starts_line() and not needs_check:
            return (yield from self._stream_calls())
        return (yield from self._hold_calls(Hold.UNTIL_TURN_ENDS, is_marked=False))

    def _grammar_starts_call(self) -> bool:
        """Tells whether the grammar takes a marker here for a call. In code, it may be text."""
        answer = self._reader.since(0)
        if self._grammar is None or "`" not in answer:
            return True
        return not self._grammar.accepts_as_text(answer + self._format.markers[0])

    def _sees_bare_start(self) -> Step[bool]:
        """Tells whether a call that lacks its marker may start here."""
        reader = self._reader
        if self._format.is_json:
            return (yield from reader.look(reader.match_any_tag(_BARE_JSON_STARTS)))
        if self._format.call_start:
            return (yield from reader.look(reader.match(self._format.call_start)))
        char = yield from reader.peek()
        return char.isalnum() and any(name[0] == char for name in self._tools.parameters)

    def _stream_calls(self) -> Step[bool]:
        parser = CallParser(self._reader, self._tools, self._output, hold=Hold.NONE)
        if not (yield from parser.parse()):
            return False
        self._after_calls()
        return True

    def _hold_calls(self, hold: Hold, *, is_marked: bool) -> Step[bool]:
        reader = self._reader
        if not reader.may_look_far:
            return False
        start = reader.position
        is_announced = is_marked and not self._is_mid_sentence() and not self._is_in_code()
        held = PartWriter(may_call=True)
        parser = CallParser(reader, self._tools, held, hold=hold)
        try:
            if not (yield from parser.parse()):
                return False
        except UnfinishedCallError:
            was_cut = (yield from reader.at_end()) and not reader.ended_turn
            return self._reject(start, is_all_text=was_cut)
        held.finish()

        is_bare_json = self._format.is_json and not is_marked  # That alone may be the answer.
        is_closed = parser.has_end_tag or (parser.has_json_arguments and not is_bare_json)
        may_lack_end = is_announced and self._closing_tag not in reader.since(start)
        may_be_unknown = is_announced and not self._tools.constrained
        is_offered = all(call.name in self._tools.parameters for call in held.parts)
        is_meant = (is_closed or may_lack_end) and (is_offered or may_be_unknown)
        if is_meant and hold is Hold.UNTIL_TURN_ENDS:
            is_meant = (yield from reader.at_end()) and reader.ended_turn
        elif is_meant:
            is_meant = yield from self._is_at_line_end()
        if not is_meant or self._was_cut_by_budget(start):
            return self._reject(start, is_all_text=is_closed)
        self._accept(held.parts, start, is_marked=is_marked)
        return True

    def _was_cut_by_budget(self, start: int) -> bool:
        """Tells whether a held call has the tag that a budget forced. No value may take that in."""
        spans_tag = self._in_reasoning and self._closing_tag in self._reader.since(start)
        return spans_tag and self._reader.was_reasoning_cut

    def _is_at_line_end(self) -> Step[bool]:
        reader = self._reader
        return "\n" in (yield from reader.look(reader.read_space())) or (yield from reader.at_end())

    def _accept(self, calls: list[Part], start: int, *, is_marked: bool) -> None:
        """Writes the held calls, whose text starts at `start`."""
        strict_names = {function.name for function in self._tools.functions if function.strict}
        is_strict = any(call.name in strict_names for call in calls)
        is_valid = not is_strict or self._fits_grammar(start, is_marked=is_marked)
        self._write(*self._splitter.end_reasoning())
        if not is_valid:
            self._output.start_call(calls[0].name)
            raise UnfinishedCallError
        for call in calls if self._tools.parallel else calls[:1]:
            self._output.add_whole_call(call.name, call.text)
        self._after_calls()

    def _fits_grammar(self, start: int, *, is_marked: bool) -> bool:
        """Tells whether the grammar accepts the answer, with the tags that its calls lack."""
        missing_tags = self._closing_tag if self._in_reasoning else ""
        if not is_marked:
            missing_tags += self._format.markers[0] + self._format.before_calls.strip("[")
        answer = self._reader.since(0)
        before = answer[:start].replace("`", "")  # In code, the grammar would take any text.
        repaired = before + missing_tags + answer[start:].rstrip()
        return self._grammar is None or self._grammar.accepts(repaired)

    def _reject(self, start: int, *, is_all_text: bool) -> bool:
        """Takes what was held as text, or else goes back to search it for a real call."""
        text = self._reader.since(start)
        has_marker = any(marker in text for marker in self._format.markers)
        # Under a grammar, a marker after the reasoning may start a call.
        is_enforced = has_marker and self._tools.constrained and not self._in_reasoning
        if is_all_text and not is_enforced and self._closing_tag not in text:
            self._add_text(text)
            return True
        self._reader.rewind(start)
        return False

    def _after_calls(self) -> None:
        self._splitter.end_reasoning()
        self._code = CodeTracker()
        self._calls_end = self._reader.position

    def _starts_line(self) -> bool:
        if self._reader.position == self._calls_end:
            return True
        return self._reader.behind(_CONTEXT_CHARS).endswith(("\n", self._closing_tag))

    def _is_in_code(self) -> bool:
        return self._is_in_block() or self._code.is_in_span()

    def _is_in_block(self) -> bool:
        is_set_off = _INDENTED_OR_QUOTED.search(self._reader.behind(_CONTEXT_CHARS))
        return self._code.is_in_block() or (self._has_text and bool(is_set_off))

    def _is_mid_sentence(self) -> bool:
        has_words = self._has_text or self._in_reasoning
        return has_words and bool(_MID_SENTENCE.search(self._reader.behind(_CONTEXT_CHARS)))

    def _add_text(self, text: str) -> None:
        self._write(*self._splitter.push(text))

    def _write(self, reasoning: str, content: str) -> None:
        self._output.add(reasoning, content)
        self._code.push(content)
        self._has_text |= bool(content.strip())

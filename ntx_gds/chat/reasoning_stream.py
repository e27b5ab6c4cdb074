"""A reasoning stream detokenizes a reply whose stop strings apply only to its answer."""

from collections.abc import Callable, Sequence

from ntx_gds.chat.gemma_turns import CALL_MARKER
from ntx_gds.chat.reasoning import GEMMA_TAGS, THINK_CLOSE, THINK_OPEN, ReasoningSplitter
from ntx_gds.tokenizer.detokenizer import Detokenizer
from ntx_gds.tokenizer.stop_strings import StopMatcher
from ntx_gds.tokenizer.tokenizer import Tokenizer


class ReasoningStream:
    """Gives the reply's text as the model wrote it, with its reasoning and tags.

    No stop string matches in the reasoning, in its tags or in the white space around them.
    `prefix` is written before the first token's text. An answer that `is_structured` follows a
    grammar, so nothing is dropped from it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        *,
        make_splitter: Callable[[], ReasoningSplitter],
        prefix: str = "",
        is_structured: bool = False,
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer)
        self._stops = StopMatcher(stops)
        self._splitter = make_splitter()
        self._prefix = prefix
        drops_tags = self._splitter.tags == GEMMA_TAGS and not is_structured
        self._stray_tags = _StrayTagFilter() if drops_tags else None
        self._held_text = ""  # This may be the start of the reasoning, or of the answer.

    @property
    def stop_string(self) -> str | None:
        return self._stops.stop_string

    @property
    def is_reasoning(self) -> bool:
        return self._splitter.part == "reasoning"

    @property
    def is_at_character_end(self) -> bool:
        return self._detokenizer.is_at_character_end

    def push(self, token: int) -> str:
        prefix = self._prefix
        self._prefix = ""
        return prefix + self._take(self._detokenizer.push(token), final=False)

    def finish(self) -> str:
        return self._take(self._detokenizer.finish(), final=True)

    def _take(self, new_text: str, *, final: bool) -> str:
        if self._stray_tags:
            is_answer = self._splitter.part == "content"
            new_text = self._stray_tags.push(new_text, is_answer=is_answer, final=final)
        self._held_text += new_text
        _, answer = self._splitter.push(new_text)
        if final:
            answer += self._splitter.finish()[1]
        elif self._splitter.part is None:
            return ""

        # The splitter holds none of the answer back, so that is the end of the text.
        before_answer = self._held_text.removesuffix(answer)
        self._held_text = ""
        return before_answer + self._stops.push(answer, final=final)


class ThinkTaggedStream(ReasoningStream):
    """Gives the reply of a model that has tags of its own, with `<think>` tags in their place."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        *,
        make_splitter: Callable[[], ReasoningSplitter],
    ) -> None:
        super().__init__(tokenizer, stops, make_splitter=make_splitter)
        self._parts = make_splitter()
        self._is_in_block = False

    def _take(self, new_text: str, *, final: bool) -> str:
        reasoning, answer = self._parts.push(super()._take(new_text, final=final))
        if final:
            last_reasoning, last_answer = self._parts.finish()
            reasoning += last_reasoning
            answer += last_answer

        text = reasoning
        if reasoning and not self._is_in_block:
            self._is_in_block = True
            text = f"{THINK_OPEN}\n{reasoning}"
        if self._is_in_block and self._parts.part == "content":
            self._is_in_block = False
            text += f"\n{THINK_CLOSE}\n\n"
        return text + answer


class _StrayTagFilter:
    """Drops the empty thought, or the lone closing tag, that Gemma 4 may write in its answer.

    It gets the text of one token at a time, so a tag that the answer only spells out is kept.
    """

    _EMPTY_BLOCK = GEMMA_TAGS.opening + GEMMA_TAGS.after_opening + GEMMA_TAGS.closing

    def __init__(self) -> None:
        self._held_text = ""
        self._is_in_block = False  # A thought that is not empty stays as it was written.
        self._has_call = False  # So do the arguments of calls.

    def push(self, piece: str, *, is_answer: bool, final: bool) -> str:
        opening_token, closing_token = GEMMA_TAGS.tokens
        self._has_call |= piece == CALL_MARKER
        if not is_answer or (self._has_call and not self._held_text):
            return piece
        if self._held_text or piece == opening_token:
            self._held_text += piece
            if self._EMPTY_BLOCK.startswith(self._held_text) and not final:
                self._held_text = self._held_text.removeprefix(self._EMPTY_BLOCK)
                return ""
            text = self._held_text
            self._held_text = ""
            self._is_in_block = piece != closing_token
            return text
        if piece != closing_token:
            return piece
        was_in_block = self._is_in_block
        self._is_in_block = False
        return piece if was_in_block else ""

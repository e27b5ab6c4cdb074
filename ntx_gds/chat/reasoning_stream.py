"""A reasoning stream detokenizes a reply whose stop strings apply only to its answer."""

from collections.abc import Callable, Sequence

from ntx_gds.chat.reasoning import ReasoningSplitter
from ntx_gds.tokenizer.detokenizer import Detokenizer
from ntx_gds.tokenizer.stop_strings import StopMatcher
from ntx_gds.tokenizer.tokenizer import Tokenizer


class ReasoningStream:
    """Gives the reply's text as the model wrote it, with its reasoning and tags.

    No stop string matches in the reasoning, in its tags or in the white space around them.
    `prefix` is written before the first token's text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        *,
        make_splitter: Callable[[], ReasoningSplitter],
        prefix: str = "",
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer)
        self._stops = StopMatcher(stops)
        self._splitter = make_splitter()
        self._prefix = prefix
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

"""A context limit refuses the prompts that leave no room for an answer, at every entrance.

It also says where the context comes from, and which options would make it large enough.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

from ntx_gds.errors import NtxError
from ntx_gds.sizes import MIB, ceil_div, round_up

ContextSource = Literal["option", "trained", "memory", "requests"]

# Without -c, an answer that has no limit of its own ends here. It leaves room for long reasoning,
# and keeps a model that loops from filling a context of a million tokens.
DEFAULT_ANSWER_TOKENS = 32_768

# A prompt that is too long is still counted, to tell the context that would hold it. Counting goes
# as far as the trained length, within this bound, and then a little further for a near miss.
_MAX_COUNTED_TRAINED_TOKENS = 1 << 20
_EXTRA_COUNTED_TOKENS = 8192

# A suggested context is a multiple of this. It leaves at least as much for an answer with no limit.
_SUGGESTION_STEP = 1024


class PromptTooLongError(NtxError):
    """Reports a prompt that leaves no room for an answer.

    The attributes are for callers that word the refusal themselves.

    Attributes:
        num_tokens: The prompt's length, or a lower bound on it unless `is_exact`.
        length: Completes "the prompt has ... tokens".
        advice: Whole sentences that give the size that would do. It may be empty.
    """

    num_tokens: int
    is_exact: bool
    length: str
    advice: str


@dataclass(frozen=True)
class ContextLimit:
    """Holds the context's size, and checks the lengths of prompts against it.

    Attributes:
        trained: The length that the model was trained on.
        vram_for: Gives the --vram with which a context of so many tokens has its KV cache in VRAM.
        answer_tokens: The request's own limit on its answer, for which a suggested -c leaves room.
        default_answer_tokens: An answer with no limit of its own ends after so many tokens.
        default_total_tokens: But it may go on until, with its prompt, it has so many.
    """

    context: int
    source: ContextSource = "option"
    trained: int | None = None
    vram_for: Callable[[int], int] | None = None
    answer_tokens: int | None = None
    default_answer_tokens: int | None = None
    default_total_tokens: int = 0

    @property
    def max_counted(self) -> int:
        """Gives the number of tokens beyond which a prompt is refused without being counted."""
        counted_trained = min(self.trained or 0, _MAX_COUNTED_TRAINED_TOKENS)
        return max(self.context, counted_trained) + _EXTRA_COUNTED_TOKENS

    def for_answer(self, max_tokens: int | None) -> Self:
        """Returns the limit for a request that has this `max_tokens`."""
        return replace(self, answer_tokens=max_tokens)

    def context_for(self, prompt_tokens: int) -> int:
        """Returns the context of one request, which is less than the whole if a default ends it."""
        if self.answer_tokens is not None or self.default_answer_tokens is None:
            return self.context
        default_end = max(prompt_tokens + self.default_answer_tokens, self.default_total_tokens)
        return min(default_end, self.context)

    def check(self, num_tokens: int) -> None:
        """Raises a PromptTooLongError unless a prompt of this length fits."""
        if num_tokens >= self.context:
            raise self._error(num_tokens, is_exact=True)

    def check_at_least(self, min_tokens: int) -> None:
        """Raises a PromptTooLongError if a prompt of this length or more is not worth counting."""
        if min_tokens > self.max_counted:
            raise self._error(min_tokens, is_exact=False)

    def describe(self) -> str:
        """Returns the start-up line, which gives the context and where it comes from."""
        origins = {
            "option": "as -c sets it",
            "trained": "the model's trained length",
            "memory": f"the most that fits in VRAM. The model was trained on {self.trained}",
            "requests": "what the longest request needs",
        }
        return f"Context: {self.context} tokens, {origins[self.source]}."

    def describe_end(self, prompt_tokens: int) -> str:
        """Completes "the answer was cut off, because", for one that has filled `context_for`."""
        end = self.context_for(prompt_tokens)
        if end < self.context:
            return f"it has {end - prompt_tokens} tokens, which is the default limit. Raise -n."
        cause = f"the context of {self.context} is full"
        if self.context == self.trained:
            return f"{cause}, and the model was trained on no more. Shorten the prompt."
        if self.source == "memory":
            return f"{cause}. Raise --vram, or raise -c, which may put the KV cache in RAM."
        return f"{cause}. Raise -c."

    def _error(self, num_tokens: int, *, is_exact: bool) -> PromptTooLongError:
        length = str(num_tokens) if is_exact else f"at least {num_tokens}"
        raising = f"Raise -c above {num_tokens}" if is_exact else "Raise -c"
        remedy = f"{raising}, or shorten the prompt."
        advice = self._advice(num_tokens, is_exact=is_exact)

        message = (
            f"The prompt has {length} tokens, which leaves no room for an answer in a context "
            f"of {self.context}. {remedy} {advice}"
        )
        error = PromptTooLongError(message.rstrip())
        error.num_tokens = num_tokens
        error.is_exact = is_exact
        error.length = length
        error.advice = advice
        return error

    def _advice(self, num_tokens: int, *, is_exact: bool) -> str:
        sentences = []
        if is_exact:
            size = self._size_that_would_do(num_tokens)
            sentences.append(f"It fits with -c {size}.")
            if self.source == "memory" and self.vram_for:
                vram_mib = ceil_div(self.vram_for(size), MIB)
                sentences.append(
                    "That may put the KV cache in RAM, which is slower. "
                    f"With --vram {vram_mib}MiB it stays in VRAM."
                )
        if self.trained is not None and num_tokens >= self.trained:
            sentences.append(
                f"The model was trained on only {self.trained} tokens, "
                "and its answers get worse beyond that."
            )
        return " ".join(sentences)

    def _size_that_would_do(self, prompt_tokens: int) -> int:
        """Leaves room for the answer, but passes the trained length only if the prompt does."""
        answer_tokens = self.answer_tokens or _SUGGESTION_STEP
        size = round_up(prompt_tokens + answer_tokens, _SUGGESTION_STEP)
        if self.trained is not None and prompt_tokens < self.trained:
            size = min(size, self.trained)
        return size

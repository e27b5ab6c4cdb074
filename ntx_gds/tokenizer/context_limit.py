"""A context limit refuses the prompts that leave no room for an answer, at every entrance."""

from dataclasses import dataclass

from ntx_gds.errors import NtxError

# Counting goes on this far past the context, so that a near miss is told its exact length.
_EXTRA_COUNTED_TOKENS = 8192


class PromptTooLongError(NtxError):
    """Reports a prompt that leaves no room for an answer.

    `length` completes "the prompt has ... tokens", for callers that have a remedy of their own.
    """

    length: str


@dataclass(frozen=True)
class ContextLimit:
    """Holds the context's size, and checks the lengths of prompts against it."""

    context: int

    @property
    def max_counted(self) -> int:
        """Gives the number of tokens beyond which a prompt is refused without being counted."""
        return self.context + _EXTRA_COUNTED_TOKENS

    def check(self, num_tokens: int) -> None:
        """Raises a PromptTooLongError unless a prompt of this length fits."""
        if num_tokens >= self.context:
            raise self._error(str(num_tokens), remedy=f"Raise -c above {num_tokens}")

    def check_at_least(self, min_tokens: int) -> None:
        """Raises a PromptTooLongError if a prompt of this length or more is not worth counting."""
        if min_tokens > self.max_counted:
            raise self._error(f"at least {min_tokens}", remedy="Raise -c")

    def _error(self, length: str, remedy: str) -> PromptTooLongError:
        error = PromptTooLongError(
            f"The prompt has {length} tokens, which leaves no room for an answer in a context "
            f"of {self.context}. {remedy}, or shorten the prompt."
        )
        error.length = length
        return error

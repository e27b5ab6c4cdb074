"""A conversation holds the messages so far, and decides which of them still fit in the context."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ntx_gds.cli.chat.file import Message
from ntx_gds.errors import NtxError
from ntx_gds.tokenizer.context_limit import ContextLimit, PromptTooLongError


class Prompt(NamedTuple):
    """A prompt holds the conversation's messages from index `first_visible` on."""

    tokens: list[int]
    first_visible: int


@dataclass
class Conversation:
    """The model no longer sees the messages before `first_visible`, but /save still writes them."""

    system: str | None = None
    messages: list[Message] = field(default_factory=list)
    first_visible: int = 0

    @classmethod
    def from_messages(cls, messages: list[Message]) -> Self:
        """Makes a conversation from a saved chat, whose system messages it joins into one."""
        system_texts = [message["content"] for message in messages if message["role"] == "system"]
        others = [message for message in messages if message["role"] != "system"]
        system = "\n\n".join(system_texts)
        return cls(system or None, others)

    def to_messages(self, start: int = 0) -> list[Message]:
        """Lists the system message, if there is one, and the messages from index `start` on."""
        if self.system is None:
            return self.messages[start:]
        return [{"role": "system", "content": self.system}, *self.messages[start:]]

    def make_prompt(
        self,
        question: Message,
        encode: Callable[[list[Message]], list[int]],
        limit: ContextLimit,
    ) -> Prompt:
        """Encodes the conversation and a new question, without changing the conversation.

        If too little of the context is left for the answer, it leaves out the oldest turns.
        Dropping any turn means prefilling the rest again, so it frees half of the context at once.
        `encode` must raise PromptTooLongError for messages that do not fit in the context.
        """
        context = limit.context

        def prompt_from(start: int) -> Prompt:
            messages = [*self.to_messages(start), question]
            return Prompt(encode(messages), start)

        def fits_in_half(start: int) -> bool:
            try:
                return len(prompt_from(start).tokens) <= context // 2
            except PromptTooLongError:
                return False

        longest_answer = limit.answer_tokens or limit.default_answer_tokens or context
        answer_reserve = min(context // 4, longest_answer)
        with suppress(PromptTooLongError):
            prompt = prompt_from(self.first_visible)
            if len(prompt.tokens) + answer_reserve < context:
                return prompt

        try:
            question_alone = prompt_from(len(self.messages))
        except PromptTooLongError as error:
            raise _question_too_long(error, context) from None

        turn_starts = self._visible_turn_starts()
        first_fitting = bisect_left(turn_starts, True, key=fits_in_half)
        if first_fitting < len(turn_starts):
            return prompt_from(turn_starts[first_fitting])
        return question_alone

    def hide_before(self, first_visible: int) -> list[str]:
        """Hides the earlier messages from the model. Returns the user's texts among them."""
        hidden = self.messages[self.first_visible : first_visible]
        self.first_visible = first_visible
        return [message["content"] for message in hidden if message["role"] == "user"]

    def _visible_turn_starts(self) -> list[int]:
        indices = range(self.first_visible, len(self.messages))
        return [index for index in indices if self.messages[index]["role"] == "user"]


def _question_too_long(error: PromptTooLongError, context: int) -> NtxError:
    remedy = "Shorten it, or start again with a larger -c."
    message = (
        f"With the system message, this one takes {error.length} tokens, "
        f"which leaves no room for an answer in a context of {context}. {remedy} {error.advice}"
    )
    return NtxError(message.rstrip())

"""The messages so far, and which of them still fit in the context."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ntx_gds.cli.chat.file import Message
from ntx_gds.errors import NtxError


class Prompt(NamedTuple):
    tokens: list[int]
    first: int  # the oldest of the conversation's messages that it holds


@dataclass
class Conversation:
    """Messages before `first` are no longer shown to the model, but are still saved."""

    system: str | None = None
    messages: list[Message] = field(default_factory=list)
    first: int = 0

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        system = "\n\n".join(
            message["content"] for message in messages if message["role"] == "system"
        )
        return cls(system or None, [message for message in messages if message["role"] != "system"])

    def since(self, first: int) -> list[Message]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return system + self.messages[first:]

    def prompt(
        self,
        question: Message,
        encode: Callable[[list[Message]], list[int]],
        context: int,
        max_tokens: int | None,
    ) -> Prompt:
        """Changes nothing. Dropping any turn means reading the rest again, so it frees half the context at a go."""

        def starting(first: int) -> Prompt:
            return Prompt(encode([*self.since(first), question]), first)

        if (
            len((whole := starting(self.first)).tokens) + min(context // 4, max_tokens or context)
            < context
        ):
            return whole
        turns = [
            at
            for at in range(self.first, len(self.messages))
            if self.messages[at]["role"] == "user"
        ]
        found = bisect_left(turns, True, key=lambda at: len(starting(at).tokens) <= context // 2)
        prompt = starting([*turns, len(self.messages)][found])
        if len(prompt.tokens) >= context:
            raise NtxError(
                f"With the system message, this one takes {len(prompt.tokens)} tokens, which leaves no room for an "
                f"answer in a context of {context}. Shorten it, or start again with a larger -c."
            )
        return prompt

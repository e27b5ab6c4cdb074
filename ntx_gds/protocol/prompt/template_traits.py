"""This module finds out what a chat template can write, by giving it small conversations.

Templates refuse some conversations, and silently leave out parts of others. Their source is too
varied to tell from it which.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

from ntx_gds.chat.template import TemplateError
from ntx_gds.protocol.prompt.tool_results import call_id
from ntx_gds.protocol.request import Message, PastCall

SystemPlace = Literal["own message", "first user message", "last user message"]

_SYSTEM = Message(role="system", content="SystemProbe")
_QUESTION = Message(role="user", content="QuestionProbe")
_NEXT_QUESTION = Message(role="user", content="FollowUpProbe")
_ANSWER = Message(role="assistant", content="AnswerProbe")
_NEXT_ANSWER = Message(role="assistant", content="AfterthoughtProbe")
_CALL = Message(
    role="assistant",
    reasoning="ReasoningProbe",
    tool_calls=[PastCall(id=call_id(1), name="probe", arguments={"text": "ArgumentProbe"})],
)
_RESULT = Message(role="tool", content="ResultProbe", name="probe", tool_call_id=call_id(1))
_ORPHAN = Message(role="tool", content="ResultProbe")

# Two prompts open the assistant's turn alike if they agree in so many characters at their ends.
_OPENING_CHARS = 8


class TemplateTraits:
    """Tells which conversations a template writes in full. Each trait is probed at its first use.

    `render` returns the prompt for some messages as they are, or raises a TemplateError.
    """

    def __init__(self, render: Callable[[Sequence[Message]], str]) -> None:
        self._render = render

    @cached_property
    def writes_questions(self) -> bool:
        """Tells whether the simplest conversation is written. If not, no other trait matters."""
        return self._writes(_QUESTION)

    @cached_property
    def writes_calls(self) -> bool:
        """Tells whether a past call and its result are written."""
        prompt = self._prompt(_QUESTION, _CALL, _RESULT)
        return "ArgumentProbe" in prompt and _RESULT.content in prompt

    @cached_property
    def writes_orphaned_results(self) -> bool:
        """Tells whether a tool's result is written even though no call comes before it."""
        among_questions = self._writes(_QUESTION, _ORPHAN, _ORPHAN, _NEXT_QUESTION, _ORPHAN)
        among_answers = self._writes(_QUESTION, _ANSWER, _ORPHAN, _NEXT_ANSWER)
        return among_questions and among_answers and self._opens_turn(_QUESTION, _ANSWER, _ORPHAN)

    @cached_property
    def system_place(self) -> SystemPlace:
        """Tells where the opening system message must be, for it to be written in every prompt."""
        if _SYSTEM.content not in self._prompt(_SYSTEM, _QUESTION):
            return "first user message"
        # Mistral Nemo adds it to the user's message that ends the conversation, if one does.
        ending_otherwise = self._prompt(_SYSTEM, _QUESTION, _ANSWER)
        if ending_otherwise and _SYSTEM.content not in ending_otherwise:
            return "last user message"
        return "own message"

    @cached_property
    def writes_late_system_in_place(self) -> bool:
        """Tells whether a later system message is written, and is not moved to the start."""
        return self._writes(_QUESTION, _ANSWER, _SYSTEM, _NEXT_QUESTION)

    @cached_property
    def takes_repeated_user(self) -> bool:
        """Tells whether one user's message may follow another."""
        return self._writes(_QUESTION, _NEXT_QUESTION)

    @cached_property
    def takes_repeated_assistant(self) -> bool:
        """Tells whether a new turn is opened for the assistant after one of its own."""
        writes_both = self._writes(_QUESTION, _ANSWER, _NEXT_ANSWER)
        return writes_both and self._opens_turn(_QUESTION, _ANSWER)

    @cached_property
    def takes_user_after_result(self) -> bool:
        """Tells whether the user may speak before the assistant has answered a tool's result."""
        return not self.writes_calls or self._writes(_QUESTION, _CALL, _RESULT, _NEXT_QUESTION)

    @cached_property
    def user_rewrites_history(self) -> bool:
        """Tells whether a user's message after a result changes how earlier turns are written."""
        if self.system_place == "last user message":
            return True
        before, _, _ = self._prompt(_QUESTION, _CALL, _RESULT).partition(_RESULT.content)
        return not self._prompt(_QUESTION, _CALL, _RESULT, _NEXT_QUESTION).startswith(before)

    @cached_property
    def takes_assistant_first(self) -> bool:
        """Tells whether the assistant may speak before the user has."""
        if not self._writes(_ANSWER, _QUESTION):
            return False
        # With tools, Llama 3 writes the first message as the user's, whatever its role.
        as_user = replace(_ANSWER, role="user")
        return self._prompt(_ANSWER, _QUESTION) != self._prompt(as_user, _QUESTION)

    @cached_property
    def takes_no_user(self) -> bool:
        """Tells whether a conversation may have no user's message at all."""
        return (
            self._writes(_SYSTEM) and self._writes(_SYSTEM, _ANSWER) and self._opens_turn(_SYSTEM)
        )

    @cached_property
    def takes_empty_answer(self) -> bool:
        """Tells whether an assistant's message may have neither content nor calls."""
        return self._writes(_QUESTION, Message(role="assistant"), _NEXT_QUESTION)

    def _opens_turn(self, *messages: Message) -> bool:
        """Tells whether the assistant's turn is opened after these, as it is after a question."""
        after_question = self._prompt(_QUESTION).rpartition(_QUESTION.content)[2]
        after_messages = self._prompt(*messages).rpartition(messages[-1].content)[2]
        return after_messages[-_OPENING_CHARS:] == after_question[-_OPENING_CHARS:]

    def _writes(self, *messages: Message) -> bool:
        """Tells whether the prompt has the content of all the messages, in their order."""
        rest = self._prompt(*messages)
        for message in messages:
            if message.content not in rest:
                return False
            rest = rest[rest.index(message.content) + len(message.content) :]
        return True

    def _prompt(self, *messages: Message) -> str:
        """Returns the prompt, which is empty if the template refuses the messages or fails."""
        try:
            return self._render(messages)
        except TemplateError:
            return ""

"""This module fits a conversation to the roles, and the orders of roles, that a template takes.

Agents send what interruptions and compactions leave behind, and cannot mend it themselves. So where
a template would refuse or drop a message, its text is moved to a neighbour, or a short turn is put
in between. A change is made where the message stands, so that the prefix before it stays cached.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ntx_gds.protocol.prompt.template_traits import TemplateTraits
from ntx_gds.protocol.request import Message

SYSTEM_LABEL = "System message:\n"
RESULT_LABEL = "Result of an earlier tool call:\n"
USER_FILLER = Message(role="user", content="Go on.")
ASSISTANT_FILLER = Message(role="assistant", content="(No answer.)")


def fit_messages(
    messages: Sequence[Message], traits: TemplateTraits, *, continues: bool
) -> list[Message]:
    """Returns messages that the template writes in full. Results must be paired with their calls.

    With `continues`, the answer goes on from the last message, which is left as it is.
    """
    fitted = _merge_system_messages(messages)
    if not traits.writes_questions:
        return fitted
    fitted = _relabel_unwritten_roles(fitted, traits)
    fitted = _open_with_user(fitted, traits)
    fitted = _alternate(fitted, traits)
    if not continues and fitted[-1].role == "assistant" and not traits.takes_repeated_assistant:
        fitted.append(USER_FILLER)
    fitted = [_fill_empty_answer(message, traits) for message in fitted[:-1]] + fitted[-1:]
    if not continues:
        fitted[-1] = _fill_empty_answer(fitted[-1], traits)
    return _place_system_message(fitted, traits)


def _merge_system_messages(messages: Sequence[Message]) -> list[Message]:
    merged = []
    for role, group in groupby(messages, lambda message: message.role):
        if role == "system":
            content = "\n\n".join(message.content for message in group)
            merged.append(Message(role="system", content=content))
        else:
            merged.extend(group)
    return merged


def _relabel_unwritten_roles(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Finds a place for late system messages, and for results that answer no call."""
    fitted: list[Message] = []
    has_answer = False
    for message in messages:
        has_answer = has_answer or message.role == "assistant"
        is_late_system = message.role == "system" and bool(fitted)
        is_orphan = message.role == "tool" and message.tool_call_id is None
        if is_late_system and not traits.writes_late_system_in_place:
            if has_answer:
                _add_note(fitted, SYSTEM_LABEL + message.content, traits)
            else:  # No prefix has been computed yet, so it can join the opening one.
                _add_to_opening(fitted, message)
        elif is_orphan and (_ends_with_result(fitted) or not traits.writes_orphaned_results):
            _add_note(fitted, RESULT_LABEL + message.content, traits)
        else:
            fitted.append(message)
    return fitted


def _ends_with_result(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1].tool_call_id is not None and messages[-1].role == "tool"


def _add_to_opening(messages: list[Message], system: Message) -> None:
    if messages[0].role == "system":
        messages[0] = _extended(messages[0], system.content)
    else:
        messages.insert(0, system)


def _add_note(messages: list[Message], text: str, traits: TemplateTraits) -> None:
    """Appends a text as a user's message, or to the last result if that saves the prefix."""
    if _ends_with_result(messages) and traits.user_rewrites_history:
        messages[-1] = _extended(messages[-1], text)
    else:
        messages.append(Message(role="user", content=text))


def _open_with_user(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    start = 1 if messages[0].role == "system" else 0
    roles = [message.role for message in messages[start:]]
    if roles[:1] == ["user"]:
        return messages
    is_taken = not roles or traits.takes_assistant_first
    if is_taken and ("user" in roles or traits.takes_no_user):
        return messages
    return [*messages[:start], USER_FILLER, *messages[start:]]


def _alternate(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    fitted = messages[:1]
    for message in messages[1:]:
        roles = (fitted[-1].role, message.role)
        if roles == ("user", "user") and not traits.takes_repeated_user:
            fitted[-1] = _extended(fitted[-1], message.content)
            continue
        if roles == ("assistant", "assistant") and not traits.takes_repeated_assistant:
            fitted.append(USER_FILLER)
        elif roles == ("tool", "user") and not traits.takes_user_after_result:
            fitted.append(ASSISTANT_FILLER)
        fitted.append(message)
    return fitted


def _fill_empty_answer(message: Message, traits: TemplateTraits) -> Message:
    is_empty_answer = message.role == "assistant" and not (message.content or message.tool_calls)
    if is_empty_answer and not traits.takes_empty_answer:
        return replace(message, content=ASSISTANT_FILLER.content)
    return message


def _place_system_message(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Puts the opening system message into a user's message, if the template would lose it."""
    system, *others = messages
    if system.role != "system" or traits.system_place == "own message":
        return messages
    user_indices = [index for index, message in enumerate(others) if message.role == "user"]
    if not user_indices:
        return [replace(system, role="user"), *others]
    index = user_indices[0 if traits.system_place == "first user message" else -1]
    content = f"{system.content}\n\n{others[index].content}"
    others[index] = replace(others[index], content=content)
    return others


def _extended(message: Message, text: str) -> Message:
    return replace(message, content=f"{message.content}\n\n{text}")

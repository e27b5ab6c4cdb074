"""This module pairs each past call with its result.

Most templates write neither ids nor names, so the model can only go by order. And what a client
calls a call differs between APIs, which must not change the prompt.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from ntx_gds.protocol.request import Message, PastCall

NO_RESULT = "This call has no result."


def pair_results(messages: Sequence[Message]) -> list[Message]:
    """Returns the messages with each turn's calls followed by one result each, in their order.

    Calls get our own ids, and results get the id and the name of their call. A result that answers
    no call has neither.
    """
    numbers = count(1)
    paired: list[Message] = []
    for turn, replies in _turns(messages):
        if turn is None:
            paired += map(_without_call, replies)
            continue
        calls = [replace(call, id=call_id(next(numbers))) for call in turn.tool_calls]
        results, others = _match_results(turn.tool_calls, replies)
        paired.append(replace(turn, tool_calls=calls))
        for call, texts in zip(calls, results, strict=True):
            content = "\n\n".join(texts) if texts else NO_RESULT
            result = Message(role="tool", content=content, name=call.name, tool_call_id=call.id)
            paired.append(result)
        paired += map(_without_call, others)
    return paired


def call_id(number: int) -> str:
    """Returns an id of nine letters and digits, the only kind that Mistral's templates take."""
    return f"call{number % 100_000:05d}"


def _turns(messages: Sequence[Message]) -> Iterator[tuple[Message | None, list[Message]]]:
    """Yields each assistant's message with what follows it. The opening messages follow None.

    Some clients send parallel calls as a message each, and then all the results. Those are joined.
    """
    turn: Message | None = None
    replies: list[Message] = []
    for message in messages:
        if message.role != "assistant":
            replies.append(message)
        elif turn and turn.tool_calls and message.tool_calls and not replies:
            turn = _join_turns(turn, message)
        else:
            yield turn, replies
            turn = message
            replies = []
    yield turn, replies


def _join_turns(first: Message, second: Message) -> Message:
    return replace(
        first,
        content="\n\n".join(filter(None, [first.content, second.content])),
        reasoning="\n\n".join(filter(None, [first.reasoning, second.reasoning])),
        tool_calls=[*first.tool_calls, *second.tool_calls],
    )


def _match_results(
    calls: Sequence[PastCall], replies: list[Message]
) -> tuple[list[list[str]], list[Message]]:
    """Returns the texts that answer each call, and the messages that answer none.

    Results are matched by id, then by name, and then by position.
    """
    results: list[list[str]] = [[] for _ in calls]
    by_id: dict[str | None, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        if call.id:
            by_id[call.id].append(index)

    unmatched = []
    for reply in replies:
        indices = by_id[reply.tool_call_id]
        if reply.role == "tool" and indices:
            # Calls that share an id are answered in order. The last takes any further results.
            index = indices.popleft() if len(indices) > 1 else indices[0]
            results[index].append(reply.content)
        else:
            unmatched.append(reply)

    unanswered = {index: call.name for index, call in enumerate(calls) if not results[index]}
    others = []
    for reply in unmatched:
        if reply.role != "tool" or not unanswered:
            others.append(reply)
            continue
        same_name = (index for index, name in unanswered.items() if name == reply.name)
        index = next(same_name, next(iter(unanswered)))
        del unanswered[index]
        results[index].append(reply.content)
    return results, others


def _without_call(message: Message) -> Message:
    return Message(role="tool", content=message.content) if message.role == "tool" else message

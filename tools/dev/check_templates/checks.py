"""Each check tries one template in one way, and yields what it finds."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ntx_gds.chat.template import TemplateError
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.prompt.template_messages import to_template_messages, to_template_tools
from ntx_gds.protocol.prompt.tool_results import pair_results
from ntx_gds.protocol.request import Function, Message, PastCall
from ntx_gds.protocol.tools import formats
from tools.dev.check_templates import cases
from tools.dev.check_templates.subject import TAG, Subject

_ANY_TAG = re.compile(rf"{TAG.pattern}|</?[\w:]+>")
_NUM_RANDOM_CASES = 200
_ARGUMENTS = {"path": 'a "b"\n東京', "options": {"lines": [1, 2], "città": True}}
_SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "options": {"type": "object", "additionalProperties": True},
    },
}


class Finding(NamedTuple):
    kind: Literal["fault", "note"]
    text: str


def check_conversations(subject: Subject, counts: Counter[str]) -> Iterator[Finding]:
    """Checks that each conversation is written in full, or is refused for its tool calls."""
    for name, case in cases.CASES.items():
        tools = cases.TOOLS if case.has_tools else []
        try:
            prompt = subject.prompt(case.messages, tools)
        except RequestError as error:
            has_calls = any(message.tool_calls for message in case.messages)
            if subject.tool_format is None and (tools or has_calls):
                counts["conversations refused for their tools or calls"] += 1
            else:
                yield Finding("fault", f"{name}: {error}")
            continue

        counts["conversations rendered"] += 1
        system_texts = [message.content for message in case.messages if message.role == "system"]
        anywhere = system_texts + [tool.name for tool in tools]
        missing = [text for text in anywhere if text not in prompt]
        if missing or not re.search(".*".join(case.texts), prompt, re.DOTALL):
            yield Finding("fault", f"{name}: the prompt lacks {missing or case.texts}")
        if case.is_regular:
            yield from _compare(name, prompt, subject.oracle(case.messages, tools), counts)


def check_random_orders(subject: Subject, counts: Counter[str]) -> Iterator[Finding]:
    """Checks that no order of roles is refused, or loses a message."""
    rng = random.Random(0)
    for _ in range(_NUM_RANDOM_CASES):
        case = cases.random_case(rng, has_tools=subject.tool_format is not None)
        outline = [
            (message.role, len(message.tool_calls) or message.content) for message in case.messages
        ]
        try:
            prompt = subject.prompt(case.messages, cases.TOOLS if case.has_tools else [])
        except RequestError as error:
            yield Finding("fault", f"{outline}: {error}")
            continue
        counts["random conversations rendered"] += 1
        missing = [text for text in case.texts if text not in prompt]
        if missing:
            yield Finding("fault", f"{outline}: the prompt lacks {missing}")


def check_continuation(subject: Subject, counts: Counter[str]) -> Iterator[Finding]:
    """Checks that a continued message ends the prompt."""
    messages = [cases.ASK, cases.REPLY]
    prompt = subject.prompt(messages, continues=True)
    if not prompt.endswith(cases.REPLY.content):
        yield Finding("fault", "a continued message does not end the prompt")
    yield from _compare("continuing", prompt, subject.oracle(messages, continues=True), counts)


def _compare(name: str, prompt: str, oracle: str | None, counts: Counter[str]) -> Iterator[Finding]:
    if oracle is None:
        counts["regular prompts that transformers cannot render"] += 1
    elif oracle == prompt:
        counts["regular prompts equal to transformers'"] += 1
    else:
        counts["regular prompts that differ from transformers'"] += 1
        yield Finding("note", f"{name}: {_difference(prompt, oracle)} in transformers")


def check_schemas(subject: Subject, counts: Counter[str]) -> Iterator[Finding]:
    """Checks that no schema is refused, and notes what the template does not show of each."""
    for name, case in cases.SCHEMAS.items():
        tool = Function(name="lookup", parameters=case.parameters)
        try:
            prompt = subject.prompt([cases.ASK], [tool])
        except RequestError as error:
            yield Finding("fault", f"schema with {name}: {error}")
            continue
        counts["schemas rendered"] += 1
        missing = [text for text in (tool.name, *case.texts) if text not in prompt]
        if missing:
            yield Finding("fault", f"schema with {name}: the prompt lacks {missing}")


def check_round_trip(subject: Subject, counts: Counter[str]) -> Iterator[Finding]:
    """Has the model write turns as the template does. They must parse, and come back the same."""
    start = [cases.RULES, cases.ASK]
    first_prompt = subject.prompt(start, cases.TOOLS)
    calls = [PastCall(name=tool.name, arguments=_ARGUMENTS) for tool in cases.TOOLS]
    reasoning = "" if subject.template.reasoning_tags.is_closed_after(first_prompt) else "Thought1"
    turns = {"one call": replace(cases.assistant("", reasoning), tool_calls=calls[:1])}
    if subject.tool_format and subject.tool_format.between_calls is not None:
        turns["two calls after text"] = replace(
            turns["one call"], content="Text1", tool_calls=calls
        )

    for name, turn in turns.items():
        results = [cases.result("Got") for _ in turn.tool_calls]
        prompt = subject.prompt([*start, turn, *results], cases.TOOLS)
        if turn.content not in prompt:
            yield Finding("note", "the template drops text beside calls")
        if not prompt.startswith(first_prompt):
            kind: Any = "note" if _rewrites(subject, start, [turn, *results]) else "fault"
            yield Finding(kind, f"{name}: {_difference(prompt, first_prompt)} the turn before")

        written = _written_turn(subject, first_prompt, prompt)
        tools = [replace(tool, parameters=_SCHEMA) for tool in cases.TOOLS]
        parsed = subject.parse(start, written, tools)
        if parsed.tool_calls != turn.tool_calls:
            yield Finding("fault", f"{name}: {written!r} is parsed as {parsed}")
            continue
        again = subject.prompt([*start, parsed, *results], cases.TOOLS)
        if again == prompt:
            counts["turns with calls parsed and written again"] += 1
        else:
            kind = "note" if again.split() == prompt.split() else "fault"
            yield Finding(kind, f"{name}, sent back: {_difference(again, prompt)} at first")

        strict_tools = [replace(tool, strict=True) for tool in tools]
        if subject.parse(start, written, strict_tools).tool_calls != turn.tool_calls:
            yield Finding("note", f"{name}: a grammar would space or escape {written!r} otherwise")


def check_prefixes(subject: Subject, counts: Counter[str]) -> Iterator[Finding]:
    """Checks that what an agent adds in mid-conversation keeps the prompt up to the last result."""
    history = [
        cases.RULES,
        cases.ASK,
        cases.calling("a", reasoning="Thought1"),
        cases.result("Got"),
    ]
    earlier, _, _ = subject.prompt(history, cases.TOOLS).partition("Got")
    next_round = [cases.calling("b", reasoning="Thought2"), cases.result("Got")]
    additions = {
        "another call": next_round,
        "a system message": [*next_round, cases.system("Rules2")],
        "a user's message": [cases.REPLY, cases.NEXT],
    }
    for name, added in additions.items():
        prompt = subject.prompt([*history, *added], cases.TOOLS)
        if prompt.startswith(earlier):
            counts["agent turns that keep the prefix"] += 1
        else:
            counts["agent turns after which the template rewrites history"] += 1
            regular = [message for message in added if message.role != "system"]
            kind: Any = "note" if _rewrites(subject, history, regular) else "fault"
            yield Finding(kind, f"after {name}: {_difference(prompt, earlier)} before")


def _rewrites(subject: Subject, earlier: list[Message], added: list[Message]) -> bool:
    """Tells whether the template rewrites history even if it gets the messages unchanged."""
    tools = to_template_tools(cases.TOOLS)
    before, after = (
        subject.template.render_escaped(to_template_messages(pair_results(messages)), tools)
        for messages in (earlier, earlier + added)
    )
    return not after.startswith(before)


def _written_turn(subject: Subject, first_prompt: str, prompt: str) -> str:
    """Returns the assistant's turn, from the generation prompt to the end of its last call."""
    opening = first_prompt.rpartition(cases.ASK.content)[2]
    rest = prompt.rpartition(cases.ASK.content)[2].partition("Got")[0]
    shared = commonprefix([opening, rest])
    if shared != opening:  # The template opens a past turn differently, from some tag on.
        shared = re.sub("<[^>]*$", "", shared)
    turn = rest.removeprefix(shared)
    tags = subject.template.reasoning_tags
    if tags.is_open_after(opening) and tags.closing not in turn:
        turn = tags.closing + turn
    elif tags.is_closed_after(opening):
        turn = turn.rpartition(tags.closing)[2]

    assert subject.tool_format
    delimiters = "".join(subject.tool_format.delimiters) + formats.GEMMA_DELIMITER
    last_argument = turn.rfind("città")
    for tag in _ANY_TAG.finditer(turn, max(last_argument, 0)):
        if tag[0] not in delimiters:
            return turn[: tag.start()].rstrip()
    return turn


def _difference(ours: str, other: str) -> str:
    start = max(len(commonprefix([ours, other])) - 10, 0)
    ours_text, other_text = (json.dumps(text[start : start + 60]) for text in (ours, other))
    return f"{ours_text} here, but {other_text}"


def check_template(path: Path, scratch: Path, counts: Counter[str]) -> tuple[str, list[Finding]]:
    """Returns the name of a template's call style, and what was found."""
    try:
        subject = Subject(path, scratch)
        subject.prompt([cases.ASK])
    except (TemplateError, RequestError) as error:
        return "no chat", [Finding("note", f"every request is refused: {error}")]

    checks = [check_conversations, check_random_orders, check_continuation]
    if subject.tool_format:
        checks += [check_schemas, check_round_trip, check_prefixes]
    findings: list[Finding] = []
    for check in checks:
        try:
            findings += check(subject, counts)
        except RequestError as error:
            findings.append(Finding("fault", f"{check.__name__}: {error}"))
    styles = [name for name, value in vars(formats).items() if value is subject.tool_format]
    return styles[0] if subject.tool_format else "no calls", findings

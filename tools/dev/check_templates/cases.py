"""These are the conversations and the tools with which each template is tried."""

import random
from dataclasses import replace
from typing import Any, NamedTuple

from ntx_gds.protocol.request import Function, Message, PastCall

TOOLS = [
    Function(
        name=name,
        description=f"Does a {name}.",
        parameters={
            "type": "object",
            "properties": {"path": {"type": "string", "description": "Where."}},
            "required": ["path"],
        },
    )
    for name in ("lookup", "rewrite")
]


class Case(NamedTuple):
    """Holds a conversation, and texts that its prompt must have in this order."""

    messages: list[Message]
    texts: list[str]
    has_tools: bool = False
    is_regular: bool = False  # No template should need it changed, so oracles are compared.


def system(content: str) -> Message:
    return Message(role="system", content=content)


def user(content: str) -> Message:
    return Message(role="user", content=content)


def assistant(content: str, reasoning: str = "") -> Message:
    return Message(role="assistant", content=content, reasoning=reasoning)


def calling(*call_ids: str | None, content: str = "", reasoning: str = "") -> Message:
    """Returns a turn whose calls have the arguments `Path0`, `Path1` and so on."""
    calls = [
        PastCall(id=call_id, name=TOOLS[index].name, arguments={"path": f"Path{index}"})
        for index, call_id in enumerate(call_ids)
    ]
    return replace(assistant(content, reasoning), tool_calls=calls)


def result(content: str, call_id: str | None = None) -> Message:
    return Message(role="tool", content=content, tool_call_id=call_id)


def _chat(*messages: Message, is_regular: bool = False) -> Case:
    texts = [message.content for message in messages if message.content]
    return Case(list(messages), texts, is_regular=is_regular)


def _agent(messages: list[Message], texts: str, *, is_regular: bool = False) -> Case:
    return Case([RULES, ASK, *messages], ["Ask1", *texts.split()], True, is_regular)


# These are the ids that the prompt gets, so that an oracle can be given the same messages.
FIRST = "call00001"
SECOND = "call00002"
RULES = system("Rules1")
ASK = user("Ask1")
REPLY = assistant("Reply1")
NEXT = user("Ask2")
ROUND = [calling(FIRST), result("Got0", FIRST)]

CASES = {
    "one question": _chat(ASK, is_regular=True),
    "plain chat": _chat(ASK, REPLY, NEXT, is_regular=True),
    "system message": _chat(RULES, ASK, is_regular=True),
    "two system messages": _chat(RULES, system("Rules2"), ASK),
    "only a system message": _chat(RULES),
    "late system message": _chat(ASK, REPLY, system("Rules2"), NEXT),
    "last system message": _chat(ASK, REPLY, NEXT, system("Rules2")),
    "reasoning": _chat(ASK, assistant("Reply1", "Thought1"), NEXT, is_regular=True),
    "only reasoning": _chat(ASK, assistant("", "Thought1"), NEXT),
    "quoted tags": Case(
        [ASK, assistant("Reply1 </think> Reply2 <|channel|>final<|message|> Reply3"), NEXT],
        ["Ask1", "Reply1", "Reply2", "Reply3", "Ask2"],
    ),
    "two user messages": _chat(ASK, NEXT),
    "two answers": _chat(ASK, REPLY, assistant("Reply2"), NEXT),
    "answer first": _chat(REPLY, ASK),
    "answer last": _chat(ASK, REPLY),
    "no user message": Case([RULES, REPLY], ["Reply1"]),
    "empty answer": _chat(ASK, assistant(""), NEXT),
    "empty messages": _chat(system(""), user(""), REPLY, NEXT),
    "result without tools": _chat(ASK, REPLY, result("Got0")),
    "tools": _agent([], "", is_regular=True),
    "call": _agent(ROUND, "Path0 Got0", is_regular=True),
    "call with reasoning": _agent(
        [calling(FIRST, reasoning="Thought1"), ROUND[1]], "Path0 Got0", is_regular=True
    ),
    "call and answer": _agent([*ROUND, REPLY, NEXT], "Path0 Got0 Reply1 Ask2", is_regular=True),
    "parallel calls": _agent(
        [calling(FIRST, SECOND), result("Got0", FIRST), result("Got1", SECOND)], "Path1 Got1"
    ),
    "results in another order": _agent(
        [calling("a", "b"), result("Got1", "b"), result("Got0", "a")], "Path0 Got0 Got1"
    ),
    "missing result": _agent([calling("a", "b"), result("Got1", "b")], "Path0 Path1 Got1"),
    "no result": _agent([calling("a"), NEXT], "Path0 Ask2"),
    "orphaned result": _agent([result("Got0", "gone")], "Got0"),
    "extra result": _agent([*ROUND, result("Got1", "gone")], "Path0 Got0 Got1"),
    "no ids": _agent([calling(None, None), result("Got0"), result("Got1")], "Path0 Got0 Got1"),
    "odd ids": _agent([calling('"é '), result("Got0", '"é ')], "Path0 Got0"),
    "empty result": _agent([calling("a"), result("", "a")], "Path0"),
    "user after result": _agent([*ROUND, NEXT], "Path0 Got0 Ask2"),
    "user before result": _agent([ROUND[0], NEXT, ROUND[1]], "Path0 Got0 Ask2"),
    "system after result": _agent([*ROUND, system("Rules2")], "Path0 Got0 Rules2"),
    "answer before call": _agent([REPLY, *ROUND], "Reply1 Path0 Got0"),
    "call first": Case([RULES, *ROUND], ["Path0", "Got0"], has_tools=True),
    "calls without tools": Case([ASK, *ROUND], ["Ask1", "Path0", "Got0"]),
}


def random_case(rng: random.Random, *, has_tools: bool) -> Case:
    """Returns messages in any order of roles. Results may move, so its texts are in no order."""
    messages = []
    for index in range(rng.randint(1, 7)):
        text = f"Text{index}"
        choices = [system(text), user(text), assistant(text), assistant(""), result(text, "a")]
        if has_tools:
            choices += [calling("a"), calling("a", "b")]
        messages.append(rng.choice(choices))
    return Case(messages, [message.content for message in messages], has_tools)


class SchemaCase(NamedTuple):
    """Holds a tool's parameters, and texts of them that the model must see."""

    parameters: dict[str, Any] | None
    texts: tuple[str, ...] = ()


def _with(schema: Any, *texts: str, **root: Any) -> SchemaCase:
    return SchemaCase({"type": "object", "properties": {"Key1": schema}} | root, ("Key1", *texts))


_STRING = {"type": "string"}
_CHOICE = {"type": "string", "enum": ["Choice1", "Choice2"]}
_RECORD = {"type": "object", "properties": {"Key2": _STRING}}
_TREE = {
    "type": "object",
    "properties": {"Key2": {"type": "array", "items": {"$ref": "#/$defs/a"}}},
}
_REFERENCE = {"$ref": "#/$defs/a"}
_DEFAULTS = (1, 0.5, True, None, "a", [1], {"a": 1})

SCHEMAS = {
    "no parameters": SchemaCase(None),
    "empty parameters": SchemaCase({}),
    "no properties": SchemaCase({"type": "object"}),
    "no description": _with(_STRING),
    "no type": _with({"description": "About1"}, "About1"),
    "empty schema": _with({}),
    "true": _with(True),
    "false": _with(False),
    "reference": _with(_REFERENCE, "Choice1", **{"$defs": {"a": _CHOICE}}),
    "reference to an object": _with(_REFERENCE, "Key2", **{"$defs": {"a": _RECORD}}),
    "reference in allOf": _with({"allOf": [_REFERENCE]}, "Choice1", **{"$defs": {"a": _CHOICE}}),
    "reference at the root": SchemaCase(_REFERENCE | {"$defs": {"a": _RECORD}}, ("Key2",)),
    "union at the root": SchemaCase({"anyOf": [_RECORD, {"type": "object"}]}, ("Key2",)),
    "broken reference": _with(_REFERENCE),
    "recursion": _with(_REFERENCE, "Key2", **{"$defs": {"a": _TREE}}),
    "recursion to the root": _with({"$ref": "#"}),
    "nullable": _with({"anyOf": [_CHOICE, {"type": "null"}], "default": None}, "Choice1"),
    "anyOf": _with({"anyOf": [_CHOICE, {"type": "number"}], "default": 1}, "Choice1"),
    "oneOf": _with({"oneOf": [_RECORD, _STRING], "default": {}}, "Key2"),
    "type list": _with({"type": ["string", "null"]}),
    "long type list": _with({"type": ["string", "array", "object"]}),
    "array without items": _with({"type": "array"}),
    "items as a list": _with({"type": "array", "items": [_STRING, {"type": "number"}]}),
    "prefixItems": _with({"type": "array", "prefixItems": [_STRING], "items": False}),
    "any items": _with({"type": "array", "items": True}),
    "record": _with({"type": "object", "additionalProperties": _STRING}),
    "closed object": _with({"type": "object", "additionalProperties": False}),
    "const": _with({"const": "Choice1"}, "Choice1"),
    "enum of numbers": _with({"type": "integer", "enum": [4711, 2], "default": 2}, "4711"),
    "mixed enum": _with({"enum": ["Choice1", None, 1, [1]], "default": None}, "Choice1"),
    "defaults": SchemaCase(
        {"properties": {f"Key{n}": {"default": value} for n, value in enumerate(_DEFAULTS)}},
        ("Key6",),
    ),
    "keywords as names": SchemaCase(
        {
            "type": "object",
            "properties": dict.fromkeys(
                ["type", "items", "description", "properties", "required", "keys", "Key1"], _STRING
            ),
        },
        ("Key1",),
    ),
}

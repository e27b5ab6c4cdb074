"""These tests check that an object has only the keys that it lists, and that JSON is compact."""

import copy
import json
import random
from datetime import date
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from jsonschema import Draft202012Validator, validate
from pydantic import BaseModel, ConfigDict, Field

from ntx_gds.errors import NtxError
from ntx_gds.protocol.errors import RequestError
from ntx_gds.sampling.grammar import GrammarCompiler, json_rule
from tests.support.chat_models import calls_of, tool, with_schema
from tests.support.json_walks import JsonGrammar
from tests.support.schemas import random_answers
from tests.support.tool_call_families import write_calls

BOOL = {"type": "boolean"}


def listing(*names, **keywords):
    """Returns an object's schema that lists booleans, and says nothing of other keys."""
    return {"type": "object", "properties": dict.fromkeys(names, BOOL), **keywords}


def holding(member, **keywords):
    return {"type": "object", "properties": {"p": member}, **keywords}


def flags(names):
    return dict.fromkeys(names, True)


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


@pytest.fixture
def grammar_of(plain):
    compiler = GrammarCompiler(plain.tokenizer)
    return lambda schema: JsonGrammar(compiler.json_schema(schema), plain.tokenizer)


A = listing("a")
B = listing("b")
DEFS = {"$defs": {"A": A}}
# Each case has a schema, a value that its author meant, and one that only JSON Schema allows.
CASES = {
    "root": (A, flags("a"), flags("az")),
    "no type": ({"properties": {"a": BOOL}}, flags("a"), "text"),
    "no type of array": ({"items": BOOL}, [True], 7),
    "no names": (listing(), {}, flags("z")),
    "nested": (holding(A), {"p": flags("a")}, {"p": flags("z")}),
    "items": ({"items": A}, [flags("a")], [flags("z")]),
    "prefixItems": ({"prefixItems": [A, B]}, [flags("a"), flags("b")], [flags("b")]),
    "map": ({"additionalProperties": A}, {"k": flags("a")}, {"k": flags("z")}),
    "ref": (ref("A") | DEFS, flags("a"), flags("z")),
    "definitions": ({"$ref": "#/definitions/A", "definitions": {"A": A}}, flags("a"), flags("z")),
    "anchor": ({"$ref": "#it", "$defs": {"A": A | {"$anchor": "it"}}}, flags("a"), flags("z")),
    "id": (
        {"$id": "urn:r", "$ref": "urn:s", "$defs": {"S": {"$id": "urn:s"} | ref("A") | DEFS}},
        flags("a"),
        flags("z"),
    ),
    "recursion": (holding({"$ref": "#"}), {"p": {"p": {}}}, {"p": {"p": flags("z")}}),
    "anyOf": ({"anyOf": [A, B]}, flags("b"), flags("ab")),
    "oneOf": (
        {"oneOf": [listing("a", required=["a"]), listing("b", required=["b"])]},
        flags("b"),
        flags("bz"),
    ),
    "oneOf by type": ({"oneOf": [A, BOOL]}, flags("a"), flags("z")),
    "union beside properties": (listing("c", anyOf=[A, B]), flags("cb"), flags("cab")),
    "allOf": ({"allOf": [A, listing("b", required=["b"])]}, flags("ab"), flags("abz")),
    "nested allOf": ({"allOf": [holding(A), holding(B)]}, {"p": flags("ab")}, {"p": flags("z")}),
    "allOf of items": ({"allOf": [{"items": A}, {"items": B}]}, [flags("ab")], [flags("z")]),
    "ref with siblings": (ref("A") | B | DEFS, flags("ab"), flags("abz")),
    "extended in one place": (
        {"properties": {"p": {"allOf": [ref("A"), B]}, "q": ref("A")}} | DEFS,
        {"p": flags("ab"), "q": flags("a")},
        {"q": flags("ab")},
    ),
    "required but unlisted": (listing("a", required=["r"]), {"a": True, "r": 7}, flags("rz")),
    "required by a branch": (listing("a", anyOf=[{"required": ["r"]}]), flags("r"), flags("rz")),
    "patterns": (listing("a", patternProperties={"^x": BOOL}), flags("ax"), flags("az")),
    "a peer's patterns": (
        {"allOf": [A, {"patternProperties": {"^x": BOOL}}]},
        flags("ax"),
        flags("az"),
    ),
    "named like keywords": (
        {"properties": {"properties": A, "const": A, "additionalProperties": BOOL, "$ref": A}},
        {"properties": flags("a"), "const": flags("a"), "$ref": {}},
        {"const": flags("z")},
    ),
    "data": (
        holding({"const": A}, default=A, examples=[A]),
        {"p": A},
        {"p": A, "z": True},
    ),
}


@pytest.mark.parametrize(("schema", "meant", "unmeant"), CASES.values(), ids=CASES)
def test_an_object_has_only_the_keys_that_it_lists(grammar_of, schema, meant, unmeant):
    original = copy.deepcopy(schema)
    grammar = grammar_of(schema)
    validate(meant, schema)
    validate(unmeant, schema)
    assert grammar.accepts(meant)
    assert not grammar.accepts(unmeant)
    assert schema == original


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"type": "object", "required": ["a"]},
        listing("a", additionalProperties=True),
        listing("a", additionalProperties=BOOL),
        listing("a", unevaluatedProperties=BOOL),
        listing("a", required=["a"], minProperties=2),
        listing("a", enum=[flags("az")]),
        {"allOf": [A], "unevaluatedProperties": True},
        {"allOf": [A, {"additionalProperties": {}}]},
        ref("A") | DEFS | {"additionalProperties": True},
    ],
)
def test_a_schema_may_allow_other_keys(grammar_of, schema):
    assert grammar_of(schema).accepts(flags("az"))


def test_a_one_of_that_only_closing_would_make_exclusive_is_refused(grammar_of):
    schema = {"oneOf": [listing("a", required=["a"]), B]}
    assert not Draft202012Validator(schema).is_valid(flags("a"))
    with pytest.raises(NtxError, match="oneOf"):
        grammar_of(schema)


def test_a_schema_whose_parts_combine_without_end_is_refused_unless_lenient(grammar_of):
    definitions = {"24": A}
    for level in range(24):
        below = ref(level + 1)
        branches = [below | {"required": ["a"]}, below | {"required": ["b"]}]
        definitions[str(level)] = {"anyOf": branches}
    schema = ref(0) | {"$defs": definitions}
    with pytest.raises(NtxError, match="too many ways"):
        grammar_of(schema)
    assert json_rule(schema, lenient=True)


class Color(Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    color: Color


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    age: int = Field(ge=0, le=20)


class Owner(BaseModel):
    name: str = Field(max_length=4, description="A name.", examples=["Ann"])
    born: date | None = None
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=2)
    by_name: dict[str, Dog] = {}
    pair: tuple[Cat, bool]
    properties: Cat = Cat(color=Color.RED)
    anything: Any = None


class Leaf(BaseModel):
    kind: Literal["leaf"]


class Fork(BaseModel):
    kind: Literal["fork"]
    left: Annotated["Fork | Leaf", Field(discriminator="kind")]
    right: "Fork | None" = Field(None, description="Another fork.")


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow")
    dog: Dog


@pytest.mark.parametrize("model", [Cat, Owner, Fork])
def test_pydantic_parses_every_answer_and_finds_no_extra_key(grammar_of, model):
    schema = model.model_json_schema()
    grammar = grammar_of(schema)
    for seed in range(12):
        value = grammar.draw(seed)
        validate(value, schema)
        model.model_validate(value, extra="forbid")


def test_a_pydantic_model_may_allow_extra_keys(grammar_of):
    grammar = grammar_of(Loose.model_json_schema())
    assert grammar.accepts({"dog": {"age": 3}, "z": 1})
    assert not grammar.accepts({"dog": {"age": 3, "z": 1}})


NAMES = ["a", "b", "c", "properties"]


def random_example(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.random() < 0.5
    if rng.random() < 0.2:
        return [random_example(rng, depth - 1)]
    names = sorted(rng.sample(NAMES, rng.randint(1, 3)))
    return {name: random_example(rng, depth - 1) for name in names}


def random_schema(rng, example, definitions, depth=3):
    """Returns a schema that `example` fits, and that describes it in several overlapping parts."""

    def describe(value):
        return random_schema(rng, value, definitions, depth - 1)

    if isinstance(example, bool):
        return rng.choice([BOOL, {"const": example}])
    if depth <= 0:
        return rng.choice([{"const": example}, {}])
    if isinstance(example, list):
        return {"type": "array", "items": describe(example[0]), "maxItems": 2}

    listed = [name for name in example if rng.random() < 0.7]
    keywords = {
        "type": "object",
        "properties": {name: describe(example[name]) for name in listed},
        "required": [name for name in example if rng.random() < 0.5],
    }
    if rng.random() < 0.1:
        keywords["additionalProperties"] = len(listed) < len(example)
    combinator = rng.choice(["allOf", "anyOf", "oneOf", "$ref", None])
    if combinator == "$ref":
        target = describe(example)
        keywords |= ref(len(definitions))
        definitions[str(len(definitions))] = target
    elif combinator == "allOf":
        keywords["allOf"] = [describe(example), describe(example)]
    elif combinator:
        keywords[combinator] = [describe(example), describe(random_example(rng, 1))]
    kept = rng.sample(list(keywords), len(keywords) - rng.randint(0, 1))
    return {keyword: keywords[keyword] for keyword in kept}


def random_schemas(count):
    for seed in range(count):
        rng = random.Random(seed)
        definitions = {}
        example = random_example(rng, 2)
        schema = random_schema(rng, example, definitions) | {"$defs": definitions}
        if Draft202012Validator(schema).is_valid(example):  # It may fit both sides of a oneOf.
            yield schema


def test_closing_leaves_a_schema_satisfiable_and_its_answers_valid(plain, grammar_of):
    compiler = GrammarCompiler(plain.tokenizer)
    num_checked = 0
    for schema in random_schemas(150):
        try:
            grammar = grammar_of(schema)
        except NtxError as error:
            # Only what llguidance cannot enforce as it stands may be refused.
            assert "oneOf" in str(error), schema
            with pytest.raises(NtxError, match="oneOf"):
                compiler.lark(f"start: %json {json.dumps(schema)}")
            continue
        validator = Draft202012Validator(schema)
        for seed in range(4):
            validator.validate(grammar.draw(seed))
        num_checked += 1
    assert num_checked > 100


@pytest.mark.parametrize("route", [{}, {"prompt": "a"}])
def test_response_format_is_unwrapped_and_closed(plain, route):
    wrapped = {"name": "a", "strict": True, "schema": listing("a", required=["a"])}
    for choice in random_answers(plain, 5, response_format=with_schema(wrapped), **route):
        text = choice["text"] if route else choice["message"]["content"]
        assert json.loads(text).keys() == {"a"}


@pytest.mark.parametrize("name", ["hermes", "qwen", "harmony"])
@pytest.mark.parametrize("strict", [False, True])
def test_arguments_are_closed(family, name, strict):
    schema = holding(ref("A"), required=["p"]) | DEFS
    tools = [tool("f", schema, strict=strict), tool("g", listing(), strict=strict)]
    body = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    calls = [calls_of(choice)[0] for choice in random_answers(family(name), 8, **body)]
    assert {called for called, _ in calls} == {"f", "g"}
    for called, arguments in calls:
        if called == "f":
            assert arguments in [{"p": {}}, {"p": {"a": True}}, {"p": {"a": False}}]
        else:
            assert arguments == {}


@pytest.mark.parametrize("name", ["hermes", "qwen", "glm-4.7"])
@pytest.mark.parametrize("strict", [False, True])
def test_an_argument_that_lists_nothing_is_free_unless_the_tool_is_strict(family, name, strict):
    tools = [tool("f", holding(listing(), required=["p"]), strict=strict)]
    if name == "hermes":
        text = '<tool_call>\n{"name": "f", "arguments": {"p": {"any": 1}}}\n</tool_call>'
    else:
        text = "</think>" + write_calls(name, [("f", {"p": {"any": 1}})])
    choice = family(name).says(text, tools=tools, tool_choice="required")
    assert ('"any"' in choice["message"]["tool_calls"][0]["function"]["arguments"]) != strict


@pytest.mark.parametrize(
    "sloppy",
    [
        {"city": "string"},
        {"city": {"type": "string"}},
        {"type": "object", "propertis": {"a": BOOL}},
        holding({"city": BOOL}),
    ],
)
def test_what_is_no_schema_is_refused_unless_in_a_tool_that_is_not_strict(family, sloppy):
    model = family("hermes")
    assert model.accept(tools=[tool("f", sloppy)], tool_choice="required").generations
    with pytest.raises(RequestError, match="In the tool f: .*not a JSON schema") as caught:
        model.accept(tools=[tool("f", sloppy, strict=True)])
    assert caught.value.param == "tools"
    with pytest.raises(RequestError, match="not a JSON schema") as caught:
        model.accept(response_format=with_schema(sloppy))
    assert caught.value.param == "response_format"


@pytest.mark.parametrize(
    "sloppy",
    [
        {"schema": {"enum": ["a"]}},
        {"required": ["a"], "unevaluatedProperties": False},
        {"oneOf": [listing("a", required=["a"]), B]},
    ],
)
def test_reading_a_schema_as_meant_never_refuses_a_tool_that_is_not_strict(family, sloppy):
    tools = [tool("f", sloppy)]
    assert family("hermes").accept(tools=tools, tool_choice="required").generations


def test_json_is_compact(grammar_of):
    grammar = grammar_of({"type": "object", "additionalProperties": {"type": "array"}})
    value = {"a": [1, " x  y"], "b": []}
    assert grammar.accepts_text(json.dumps(value))
    assert grammar.accepts_text(json.dumps(value, separators=(",", ":")))
    for text in ('{\n"a": []}', '{ "a": []}', '{"a" : []}', '{"a":  []}', '{"a": [1,\n2]}', "{} "):
        assert not grammar.accepts_text(text)

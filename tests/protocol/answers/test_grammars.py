"""These tests check that grammars force valid JSON and tool calls, whatever the logits."""

import gc
import json
import socket
from types import SimpleNamespace

import numpy as np
import pytest
from jsonschema import validate

from ntx_gds.errors import NtxError
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.sampling.grammar import GrammarCompiler
from tests.support.chat_models import Model, calls_of, finish, tool, with_schema
from tests.support.schemas import (
    PET,
    SCHEMAS,
    SIZE,
    STRICT,
    TOOLS,
    closed_object,
    random_answers,
    valid_calls,
)
from tests.support.vocabularies import load, write_spm

WITH_TOOLS = ["hermes", "thinking", "hidden", "llama", "granite"]
OPENED = {"chat_template_kwargs": {"opened": True}}


@pytest.mark.parametrize("schema", [PET, SIZE, {"type": "string"}, {"type": "object"}, {}, True])
@pytest.mark.parametrize(("name", "body"), [("plain", {}), ("thinking", {}), ("hidden", OPENED)])
def test_any_logits_give_json_within_the_schema(family, name, body, schema):
    for choice in random_answers(family(name), 10, response_format=with_schema(schema), **body):
        validate(json.loads(choice["message"]["content"]), schema)


def test_json_object_and_plain_completions(plain):
    for choice in random_answers(plain, prompt="a", response_format={"type": "json_object"}):
        assert isinstance(json.loads(choice["text"]), dict)


@pytest.mark.parametrize("name", ["thinking", "spelled", "hidden"])
@pytest.mark.parametrize(("start", "body"), [("<think>", {}), ("\n<think>", {}), ("", OPENED)])
def test_a_schema_leaves_room_for_reasoning(family, name, start, body):
    choice = family(name).says(
        f"{start}So {{7}}.</think>\n\n17", response_format=with_schema(SIZE), **body
    )
    assert choice["message"]["reasoning_content"] == "So {7}."
    assert choice["message"]["content"] == "17"


@pytest.mark.parametrize(
    ("name", "body"), [("hermes", {}), ("thinking", {"reasoning_effort": "none"})]
)
def test_a_schema_allows_no_reasoning_where_the_model_does_not_reason(family, name, body):
    choice = family(name).says("<think>Hm</think>17", response_format=with_schema(SIZE), **body)
    assert "reasoning_content" not in choice["message"]
    assert 3 <= int(choice["message"]["content"]) <= 40


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_required_gives_only_valid_calls(family, name):
    choices = random_answers(family(name), tools=TOOLS, tool_choice="required")
    for choice in choices:
        assert choice["finish_reason"] == "tool_calls"
        assert choice["message"]["content"] is None
    assert {called for choice in choices for called in valid_calls(choice)} == SCHEMAS.keys()


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("hermes", "<tool_call>\n{0}\n</tool_call>\n<tool_call>\n{0}\n</tool_call>"),
        ("granite", "<|tool_call|>[{0}, {0}]"),
    ],
)
def test_parallel_calls(family, name, form, parallel):
    text = form.format('{"name": "ping", "arguments": {}}')
    choice = family(name).says(
        text, tools=TOOLS, tool_choice="required", parallel_tool_calls=parallel
    )
    expected = ["ping", "ping"] if parallel else ["ping"]
    assert valid_calls(choice) == expected


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_named_tool_is_called_once(family, name):
    choices = random_answers(
        family(name), 8, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "code"}}
    )
    assert all(valid_calls(choice) == ["code"] for choice in choices)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_strict_tools_leave_the_choice_to_the_model(family, name):
    called = [
        valid_calls(choice)
        for choice in random_answers(family(name), 40, tools=STRICT, parallel_tool_calls=False)
    ]
    assert {len(names) for names in called} == {0, 1}
    for text in ("", "Just <b>text</b> {}.\n", "[1] a"):
        assert family(name).says(text, tools=STRICT)["message"]["content"] == text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("spelled", 'Wait.\n<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'),
        ("hidden", 'Wait.\n<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'),
        ("llama", '{"name": "ping", "parameters": {}}'),
        ("llama", '<|python_tag|>{"name": "ping", "parameters": {}}'),
        ("granite", '<|tool_call|>[{"name": "ping", "arguments": {}}]'),
        ("granite", '<tool_call>[{"name": "ping", "arguments": {}}]'),
        ("granite", '[{"name": "ping", "arguments": {}}]'),
    ],
)
def test_strict_tools_allow_each_familys_own_spelling(family, name, text):
    choice = family(name).says(text, tools=STRICT, logprobs=True)
    assert valid_calls(choice) == ["ping"]
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == text


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_allowed_tools_beside_a_schema(family, name):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("code")]}}
    choices = random_answers(
        family(name), tools=TOOLS, tool_choice=allowed, response_format=with_schema(PET)
    )
    called = {frozenset(valid_calls(choice)) for choice in choices}
    assert called == {frozenset(), frozenset(["code"])}
    for choice in choices:
        if not calls_of(choice):
            validate(json.loads(choice["message"]["content"]), PET)


def test_a_tool_that_is_not_strict_may_have_keywords_that_cannot_be_enforced(family):
    schema = closed_object(tags={"type": "array", "uniqueItems": True, "maxItems": 0})
    choice = family("hermes").answer_randomly(
        0, tools=[tool("f", schema)], tool_choice="required", parallel_tool_calls=False
    )
    assert calls_of(choice) == [("f", {"tags": []})]


def test_no_token_goes_on_whitespace(plain):
    choice = plain.says("{" + " " * 400, response_format=with_schema(closed_object()))
    assert choice["message"]["content"] == "{}"
    assert choice["finish_reason"] == "stop"


@pytest.mark.slow
def test_draft_trees_change_nothing(plain):
    def answers(**settings):
        model = Model(plain.runtime.settings.model, **settings)
        builder = model.accept(response_format=with_schema(PET), n=3, seed=1)
        with model.runtime.engine(InteractiveWorkload(3)) as engine:
            for generation in builder.generations:
                engine.add(generation)
            choices = finish(builder, engine.step)["choices"]
            return [choice["message"]["content"] for choice in choices], engine.decode.passes

    texts, passes = answers()
    drafted, drafted_passes = answers(draft=plain.runtime.settings.model, tree_nodes=32)
    assert drafted == texts
    assert drafted_passes < passes
    for text in drafted:
        validate(json.loads(text), PET)


def test_forced_text_gains_no_space_under_sentencepiece(tmp_path):
    scores = {"▁": 0, "a": 0, "b": 0, "ab": 1, '"': 0, '▁"': 2}
    tokenizer = load(write_spm(tmp_path / "v.gguf", scores))
    constraint = GrammarCompiler(tokenizer).json_schema({"const": "ab é"})
    tokens = []
    allowed = constraint.allowed()
    while not allowed[tokenizer.vocabulary.roles["eos"]]:
        tokens.append(int(np.flatnonzero(allowed)[-1]))
        constraint.push(tokens[-1])
        allowed = constraint.allowed()
    assert b"".join(map(tokenizer.piece, tokens)).decode() == '"ab é"'
    assert tokenizer.vocabulary.plain_ids["ab"] in tokens


def test_constraints_from_one_schema_are_independent(plain):
    grammars = GrammarCompiler(plain.tokenizer)
    first = grammars.json_schema(SIZE)
    second = grammars.json_schema(SIZE)
    with pytest.raises(NtxError, match="could not be followed"):
        first.push(ord("x"))
    assert np.flatnonzero(second.allowed()).tolist() == list(b"123456789")


def test_a_chain_of_references_that_would_overflow_the_stack_is_refused(plain):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}
    with pytest.raises(NtxError, match="chain too deeply"):
        GrammarCompiler(plain.tokenizer).json_schema(
            {"$ref": "#/$defs/0", "$defs": links | {"5000": SIZE}}
        )


def test_a_large_schema(plain):
    schema = {
        "type": "object",
        "properties": {f"p{n}": SIZE for n in range(600)},
        "additionalProperties": False,
    }
    text = '{"p7": 3, "p599": 40}'
    assert plain.says(text, response_format=with_schema(schema))["message"]["content"] == text


@pytest.mark.parametrize(
    "value", [{"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}, {"const": "a" * 99_999}]
)
def test_a_long_forced_text_is_not_spelled_out_at_every_token(plain, monkeypatch, value):
    lengths = [0]
    real_encode = plain.tokenizer.encode

    def recording_encode(text, **options):
        lengths.append(len(text))
        return real_encode(text, **options)

    monkeypatch.setattr(plain.tokenizer, "encode", recording_encode)
    constraint = GrammarCompiler(plain.tokenizer).json_schema(closed_object(b=value))
    for token in b'{"b":"aaa':
        assert constraint.allowed()[token]
        constraint.push(token)
    allowed = np.flatnonzero(constraint.allowed())
    assert {plain.tokenizer.piece(token) for token in allowed} == {b"a", b"aa"}
    assert max(lengths) < 100


def test_a_garbage_collection_is_not_blamed_on_the_schema(plain, monkeypatch):
    constraint = GrammarCompiler(plain.tokenizer).json_schema(closed_object(name=SIZE))
    collections = []
    thresholds = gc.get_threshold()
    # On this clock, each collection takes seconds, and nothing else takes any time.
    clock = SimpleNamespace(thread_time=lambda: len(collections))
    monkeypatch.setattr("ntx_gds.sampling.grammar.time", clock)
    gc.callbacks.append(lambda phase, _: collections.append(phase))
    gc.set_threshold(1)
    try:
        for token in b'{"name"':
            constraint.allowed()
            constraint.push(token)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert collections
    assert gc.isenabled()


def test_a_slow_grammar_fails_its_own_answer(plain, monkeypatch):
    monkeypatch.setattr("ntx_gds.sampling.grammar.MAX_MASK_S", -1)
    with pytest.raises(NtxError, match="for one token"):
        plain.says("7", response_format=with_schema(SIZE))


def test_a_schema_fetches_nothing(plain, tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        http_url = f"http://127.0.0.1:{listener.getsockname()[1]}/s.json"
        file_url = (tmp_path / "schema.json").as_uri()
        for url in (http_url, file_url):
            with pytest.raises(NtxError, match="cannot be enforced"):
                GrammarCompiler(plain.tokenizer).json_schema({"$ref": url})
        with pytest.raises(BlockingIOError):
            listener.accept()

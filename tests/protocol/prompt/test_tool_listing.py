"""These tests check how templates that walk a tool's schema get to show it."""

import json
import random
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from ntx_gds.protocol.prompt.plain_schemas import plain_schema
from tests.support.chat_models import tool
from tools.dev.check_templates.__main__ import main
from tools.dev.check_templates.cases import SCHEMAS

_MESSAGES = (
    "{% for m in messages %}[{{ m.content }}{% for call in m.tool_calls %}"
    "{{ '\n' if not loop.first }}<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>{% endfor %}["
)
# It knows a few keywords, and joins values to strings whatever their type.
WALKING = (
    "{% macro show(s) %}{% if s.enum and s.type == 'string' %}{{ s.enum | join('|') }}"
    "{% elif s.oneOf %}{% for v in s.oneOf %}{{ show(v) }}/{% endfor %}"
    "{% elif s.type == 'array' %}{{ show(s['items']) if 'items' in s }}[]"
    "{% elif s.properties %}({% for key, p in s.properties.items() %}{{ key }}:{{ show(p) }}"
    "{{ '=' + p.default if p.default is defined }}{{ ' #' + p.description if p.description }};"
    "{% endfor %}){% else %}{{ s.type or 'any' }}{% endif %}{{ '?' if s.nullable }}{% endmacro %}"
    "{% for t in tools %}{{ t.function.name + ' ' + t.function.description }}"
    "{{ show(t.function.parameters) }}{% endfor %}" + _MESSAGES
)
# It insists on a type for each parameter, and fails on anything nested.
FLAT = (
    "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.description.strip() }}"
    "{% for key, p in t.function.parameters.properties.items() %}"
    "{{ raise_exception('nested') if p.type in ('object', 'array') }}"
    "{{ key }}:{{ p.type.upper() }}{{ p.description.strip() }}{{ p.enum }}{{ p.oneOf }}"
    "{% endfor %}{% endfor %}" + _MESSAGES
)


class Node(BaseModel):
    kind: Literal["file", "folder"]
    children: list["Node"] = []


class Search(BaseModel):
    root: Node | None = Field(None, description="Start")
    depth: Literal[1, 2] = 1
    span: tuple[int, int]
    mode: Literal["fast"] | int


def test_a_pydantic_schema_is_shown_in_the_keywords_that_the_template_knows(templated):
    prompt = templated(WALKING).prompt(tools=[tool("f", Search.model_json_schema())])
    assert prompt.startswith(
        "f (root:(kind:file|folder;children:object[]=[];)?=null #Start;"
        "depth:integer=1 #One of: 1, 2.;span:integer[];mode:fast/integer/;)"
    )


def test_a_template_that_prints_json_gets_the_schema_unchanged(family):
    tools = [tool("f", Search.model_json_schema()), tool("g", Node.model_json_schema())]
    assert json.dumps(tools) in family("hermes").prompt(tools=tools)


@pytest.mark.parametrize("template", [WALKING, FLAT], ids=["walking", "flat"])
def test_no_schema_is_refused_or_hidden(templated, template):
    model = templated(template)
    for name, case in SCHEMAS.items():
        prompt = model.prompt(tools=[tool("f", case.parameters)])
        assert all(text in prompt for text in case.texts), name


def test_a_tool_that_the_template_fails_on_does_not_change_the_others(templated):
    nested = {"properties": {"a": {"type": "array"}}}
    simple = {"properties": {"b": {"type": "integer", "description": "!"}}}
    prompt = templated(FLAT).prompt(tools=[tool("f", nested), tool("g", simple, description="G")])
    in_words = f"Its arguments fit this JSON schema: {json.dumps(nested)}"
    assert prompt.startswith(f"f {in_words}a:ANYg Gb:INTEGER![")


def random_value(rng, depth):
    """Returns JSON whose keys are keywords, with values of any type."""
    leaves = [None, True, 1, "null", "string", "array", "object", "#", "#/$defs/type", [], {}]
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(leaves)
    if rng.random() < 0.3:
        return [random_value(rng, depth - 1) for _ in range(2)]
    keywords = (
        "type description properties required items prefixItems enum const default "
        "anyOf oneOf allOf $ref $defs additionalProperties"
    )
    return {key: random_value(rng, depth - 1) for key in rng.sample(keywords.split(), 4)}


@pytest.mark.parametrize("template", [WALKING, FLAT], ids=["walking", "flat"])
def test_any_value_of_any_keyword_is_rendered(templated, template):
    model = templated(template)
    rng = random.Random(0)
    for _ in range(150):
        root = random_value(rng, 3)
        schema = root if isinstance(root, dict) else {}
        schema = schema | rng.choice([{}, {"properties": {"a": random_value(rng, 3)}}])
        assert "marked" in model.prompt(tools=[tool("marked", schema)])


def test_references_cannot_multiply_a_schema_without_bound():
    def doubling(number):
        reference = {"$ref": f"#/$defs/{number + 1}"}
        return {"type": "object", "properties": {"a": reference, "b": reference}}

    schema = doubling(-1) | {"$defs": {str(number): doubling(number) for number in range(500)}}
    assert len(json.dumps(plain_schema(schema))) < 100_000


def test_the_checker_passes_a_whole_template_and_faults_a_wrong_style(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("sys.argv", ["check_templates", str(tmp_path)])
    (tmp_path / "own.jinja").write_text(WALKING)
    assert main() == 0
    assert "own: HERMES" in capsys.readouterr().out

    wrong_style = WALKING.replace("call.function | tojson", "call.function.values() | join(' ')")
    (tmp_path / "own.jinja").write_text(wrong_style)
    assert main() == 1
    assert "is parsed as" in capsys.readouterr().out

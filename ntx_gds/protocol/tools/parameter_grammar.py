r"""This module writes the grammar of arguments that stand between tags (Qwen XML and GLM).

llguidance enforces a JSON schema only on JSON text, so each parameter gets its own piece of Lark.
Take a required `city` of at most 20 characters, and an optional integer `days`. GLM writes

    <arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days</arg_key><arg_value>3</arg_value>

and the grammar, somewhat shortened, is

    ("<arg_key>" "city" "</arg_key><arg_value>" text_1)
    ("<arg_key>" "days" "</arg_key><arg_value>" json_2 "</arg_value>")?

    TEXT_0: /(?s:.{0,20})/
    text_1[lazy]: TEXT_0 "</arg_value>"
    json_2: %json {"allOf": [{"type": "integer"}]}

The arguments come in the schema's order. A simple string is raw text, as the model expects. Any
other value is JSON, even a string with a `pattern`. answers/grammar.py explains the Lark syntax.
"""

import json
from functools import cache
from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.protocol.tools.formats import ArgumentTags
from ntx_gds.protocol.tools.parameters import Parameter, Parameters
from ntx_gds.sampling.grammar import MAX_SCHEMA_BYTES, GrammarCompiler, json_rule, schema_text
from ntx_gds.sampling.schemas.keywords import Schema
from ntx_gds.sampling.schemas.references import resolve_ref

_ANY_KEY = "/[A-Za-z0-9_.-]{1,64}/"
# These keywords limit the arguments together, so a rule for each argument cannot enforce them.
_WHOLE_OBJECT_KEYWORDS = {
    "$ref",
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "if",
    "enum",
    "const",
    "minProperties",
    "maxProperties",
    "patternProperties",
    "propertyNames",
    "unevaluatedProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
}
# The rules can far outgrow the schema, as each parameter has its own copy of what it refers to.
_MAX_RULE_CHARS = 8 * MAX_SCHEMA_BYTES


def is_written_raw(parameter: Parameter, tags: ArgumentTags) -> bool:
    """Tells whether the grammar has a parameter's value written as raw text, and not as JSON."""
    if not parameter.is_simple_string:
        return False
    end_tag = tags.after_value.strip()
    return not any(end_tag in string for string in parameter.enum_strings)


def is_token_literal(lark: str) -> bool:
    """Tells whether a result of `GrammarCompiler.literal` starts with a token id, not text."""
    return lark.startswith("<[")


class ParameterRules:
    """Collects the named rules that the arguments of several functions need."""

    def __init__(self, grammars: GrammarCompiler, tags: ArgumentTags) -> None:
        self._literal = cache(grammars.literal)  # Every parameter has the same few tags.
        self._tags = tags
        self._name_by_body: dict[str, str] = {}  # Equal rules share one name.
        self._num_chars = 0

    @property
    def rules(self) -> dict[str, str]:
        """Maps the name of each rule so far to its body."""
        return {name: body for body, name in self._name_by_body.items()}

    def add_function(self, schema: Schema, *, lenient: bool) -> str:
        """Returns the Lark expression for one function's arguments, and adds the rules it uses.

        `lenient` passes over keywords that cannot be enforced. Otherwise they raise an NtxError.
        """
        schema_text(schema)  # This call only checks the schema's size and depth.
        parameters = Parameters(schema)
        if not lenient:
            _check_enforceable(parameters)

        if not parameters.named and _allows_unnamed(parameters.schema):
            argument = self._argument(_ANY_KEY, parameters.additional, parameters.root, lenient)
            return f"({argument})*"

        required = set(parameters.required)
        expressions = []
        for key, parameter in parameters.named.items():
            if parameter.schema is False and key not in required:
                continue
            argument = self._argument(self._key_literal(key), parameter, parameters.root, lenient)
            expressions.append(f"({argument})" if key in required else f"({argument})?")
        return " ".join(expressions)

    def _key_literal(self, key: str) -> str:
        if not key or key != key.strip() or self._tags.after_key in key:
            raise NtxError(
                f"This model cannot write the parameter name {key!r:.60} between its tags. "
                "Rename it."
            )
        return _lark_string(key)

    def _argument(self, key: str, parameter: Parameter, root: Schema, lenient: bool) -> str:
        """Returns the expression for one argument with its tags. `key` is already Lark."""
        tags = self._tags
        if is_written_raw(parameter, tags):
            value = self._raw_value(parameter)
        else:
            schema = _make_self_contained(parameter.schema, root)
            rule_name = self._add_rule("json_{}", json_rule(schema, lenient=lenient))
            value = f"{rule_name} {self._literal(tags.after_value)}"
        before_key = self._literal(tags.before_key)
        after_key = self._literal(tags.after_key + tags.before_value)
        return f"{before_key} {key} {after_key} {value}"

    def _raw_value(self, parameter: Parameter) -> str:
        """Returns the expression for a raw string and its end tag.

        The string ends at the first end tag that leaves it long enough. For that, a tag that is
        spelled out as text must be in the same lazy lexeme as the string. Where the format ends the
        line after the tag, one in the middle of a line is part of the string.
        """
        end_tag = self._tags.after_value.strip()
        space_before, _, space_after = self._tags.after_value.partition(end_tag)

        strings = list(parameter.enum_strings)
        if "null" in parameter.types:
            strings += ["null", "None"]
        alternatives = [_lark_string(string + space_before) for string in strings]
        if parameter.length_bounds:
            minimum, maximum = parameter.length_bounds
            repeat = f"{minimum}," if maximum is None else f"{minimum},{maximum}"
            optional_space = f"{json.dumps(space_before)}?" if space_before else ""
            alternatives.append(f"/(?s:.{{{repeat}}})/ {optional_space}")
        text = self._add_rule("TEXT_{}", " | ".join(alternatives))

        closed_text = self._add_rule("text_{}[lazy]", f"{text} {json.dumps(end_tag + space_after)}")
        end_literal = self._literal(end_tag + space_after)
        if is_token_literal(end_literal):
            closed_text += f" | {text} {end_literal}"
        return f"({closed_text})"

    def _add_rule(self, name_pattern: str, body: str) -> str:
        """Adds a rule, unless an equal one exists. Returns the name by which to refer to it."""
        self._num_chars += len(body)
        if self._num_chars > _MAX_RULE_CHARS:
            raise NtxError(
                "The tools' parameters refer to too much of their schemas. "
                "Make the schemas smaller."
            )
        if body not in self._name_by_body:
            self._name_by_body[body] = name_pattern.format(len(self._name_by_body))
        return self._name_by_body[body].removesuffix("[lazy]")


def _allows_unnamed(schema: Schema) -> bool:
    """Tells whether an object may have keys that it does not name. `properties` closes it."""
    return schema.get("additionalProperties", "properties" not in schema) is not False


def _check_enforceable(parameters: Parameters) -> None:
    # The root's own `$ref` does no harm once `Parameters` has followed it.
    keywords = (parameters.root.keys() - {"$ref"}) | parameters.schema.keys()
    unenforceable = keywords & _WHOLE_OBJECT_KEYWORDS
    if unenforceable:
        raise NtxError(
            "The schema cannot be enforced: this model writes each argument apart, "
            f"so {min(unenforceable)} cannot apply to them together. "
            "Move it into a property, or turn strict off."
        )


def _lark_string(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return quoted.replace("\x7f", "\\u007f")  # Lark's strings cannot hold DEL unescaped.


def _make_self_contained(schema: Any, root: Schema) -> Schema:
    """Returns a part of `root` as a schema of its own, with copies of all that it refers to."""
    name_by_reference: dict[str, str] = {}
    targets = []

    def copy_with_new_refs(value: Any) -> Any:
        if isinstance(value, list):
            return [copy_with_new_refs(item) for item in value]
        if not isinstance(value, dict):
            return value

        copy = {}
        for key, item in value.items():
            is_data = key in ("enum", "examples") and isinstance(item, list)
            copy[key] = item if is_data else copy_with_new_refs(item)

        target = resolve_ref(root, value.get("$ref"))
        if target is not None:
            reference = value["$ref"]
            if reference not in name_by_reference:
                name_by_reference[reference] = f"part-{len(name_by_reference)}"
                targets.append(target)
            copy["$ref"] = f"#/$defs/{name_by_reference[reference]}"
        return copy

    schema_copy = copy_with_new_refs(schema)
    target_copies = []
    for target in targets:  # The list grows meanwhile, as targets refer to further ones.
        target_copies.append(copy_with_new_refs(target))
    definitions = dict(zip(name_by_reference.values(), target_copies, strict=True))
    return {"allOf": [schema_copy], "$defs": definitions}

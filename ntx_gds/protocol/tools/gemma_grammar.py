r"""This module writes the grammar of a function's arguments in Gemma 4's syntax.

llguidance enforces a JSON schema only on JSON text, so the schema's structure is spelled out in
Lark. A required list of strings, `{cities:[<|"|>Oslo<|"|>]}`, gets about these rules:

    "{" "cities:" value_1 "}"

    value_1: "[" (string_0 (/, ?/ string_0)*)? "]"
    string_0[lazy]: "<|\"|>" /(?s:.*)/ "<|\"|>"

Numbers are the same in both syntaxes, and are left to llguidance. So is any part of a schema that
these rules cannot express, such as a `pattern`. The model must write that part as JSON, which
gemma_values.py reads too. Keys come in any order, since the model has learnt to sort them.
"""

import json
from collections import deque
from typing import Any

from ntx_gds.protocol.tools.argument_rules import (
    MAX_UNORDERED,
    ArgumentRules,
    lark_string,
    whole_object_keywords,
)
from ntx_gds.protocol.tools.formats import GEMMA_DELIMITER
from ntx_gds.protocol.tools.gemma_values import BARE_KEY_CHAR, MAX_BARE_KEY_CHARS
from ntx_gds.protocol.tools.parameters import Parameter, Parameters, allowed_types
from ntx_gds.sampling.grammar import json_rule, schema_text
from ntx_gds.sampling.schemas.keywords import CONSTRAINTS, TYPES, Schema, dict_at, listed_values
from ntx_gds.sampling.schemas.references import resolve_ref

_DELIMITER = json.dumps(GEMMA_DELIMITER)
_ANY_KEY = r"/[\w$@][\w$@.\/ -]{0,63}:/"
_COMMA = "/, ?/"
_MAX_COUNTED_ITEMS = 1000
_MAX_COUNTED_CHARS = 64

_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# A schema with no other constraints than these is written in Gemma's syntax.
_EXPRESSIBLE_KEYWORDS = {
    *("type", "enum", "const", "minLength", "maxLength", "items", "minItems", "maxItems"),
    *("properties", "required", "additionalProperties"),
    *_NUMBER_KEYWORDS,
}


class GemmaArgumentRules(ArgumentRules):
    """Collects the rules for arguments in Gemma 4's syntax."""

    def __init__(self) -> None:
        super().__init__()
        # These hold the function that is being added.
        self._root: Schema = {}
        self._lenient = False
        # A schema that is referred to has a rule of its own, which is named before it is written.
        self._reference_names: dict[int, str] = {}
        self._unwritten: deque[tuple[str, Any]] = deque()
        self._reference_rules: dict[str, str] = {}

    @property
    def rules(self) -> dict[str, str]:
        return super().rules | self._reference_rules

    def add_function(self, schema: Schema, *, lenient: bool) -> str:
        schema_text(schema)  # This call only checks the schema's size and depth.
        parameters = Parameters(schema)
        if not lenient and whole_object_keywords(parameters):
            return json_rule(schema, lenient=lenient)
        self._root = schema
        self._lenient = lenient
        self._reference_names = {}
        arguments = self._object(parameters.schema) or json_rule(schema, lenient=lenient)
        while self._unwritten:
            name, target = self._unwritten.popleft()
            self._reference_rules[name] = self._value(target)
        return arguments

    def _value(self, schema: Any) -> str:
        """Returns the name of the rule for a value."""
        if schema is True:
            return self._any_value()
        if not isinstance(schema, dict):
            return self._json(schema)
        keywords = schema.keys() & CONSTRAINTS
        if not keywords:
            return self._any_value()
        alternatives = self._branches(schema, keywords) or self._by_type(schema, keywords)
        if not alternatives:
            return self._json(schema)
        return self._add_rule("value_{}", " | ".join(alternatives))

    def _branches(self, schema: Schema, keywords: set[str]) -> list[str]:
        """Returns the alternatives of a schema that is only a reference or a union."""
        if keywords == {"$ref"}:
            target = resolve_ref(self._root, schema["$ref"])
            return [] if target is None else [self._reference(target)]
        unions = ["anyOf", "oneOf"] if self._lenient else ["anyOf"]
        for keyword in (*unions, "allOf"):
            members = schema.get(keyword)
            is_alone = keywords == {keyword} and isinstance(members, list)
            if is_alone and (keyword in unions or len(schema[keyword]) == 1):
                return [self._value(member) for member in schema[keyword]]
        return []

    def _by_type(self, schema: Schema, keywords: set[str]) -> list[str]:
        """Returns an alternative for each type that a schema allows, or none if it is beyond us."""
        if not keywords <= _EXPRESSIBLE_KEYWORDS or {"enum", "const"} <= keywords:
            return []
        if "type" not in schema and "properties" in schema:
            schema = schema | {"type": "object"}
        elif "type" not in schema and "items" in schema:
            schema = schema | {"type": "array"}

        alternatives = []
        for name in filter(allowed_types(schema).__contains__, TYPES):
            alternative = None
            if name == "string":
                alternative = self._string(schema)
            elif name == "array" and listed_values(schema) is None:
                alternative = self._array(schema)
            elif name == "object" and listed_values(schema) is None:
                alternative = self._object(schema)
            alternatives.append(alternative or self._json(schema | {"type": name}))
        return alternatives

    def _string(self, schema: Schema) -> str | None:
        bounds = _bounds(schema, "minLength", "maxLength")
        if bounds is None:
            return None
        minimum, maximum = bounds
        values = listed_values(schema)
        if values is not None:
            strings = [value for value in values if isinstance(value, str)]
            if bounds != (0, None) or any(GEMMA_DELIMITER in string for string in strings):
                return None
            delimited = [GEMMA_DELIMITER + string + GEMMA_DELIMITER for string in strings]
            return " | ".join(map(lark_string, delimited))

        if minimum > _MAX_COUNTED_CHARS:
            return None
        text = self._text(minimum, maximum)
        return self._add_rule("string_{}[lazy]", f"{_DELIMITER} {text} {_DELIMITER}")

    def _text(self, minimum: int, maximum: int | None) -> str:
        """Returns the pattern of a string's text, whose first `minimum` characters start no `<|`.

        A delimiter there would end the string too soon. llguidance cannot intersect a long count
        with another pattern, so this builds the text from its end, a character at a time.
        """
        spare = None if maximum is None else maximum - minimum
        text = _up_to(spare)
        # This is the same text where it follows a "<".
        after_bracket = '""' if spare == 0 else f"(/[^|]/ {_up_to(spare and spare - 1)})?"
        for _ in range(minimum):
            bracket_first = f'"<" {after_bracket}'
            after_bracket = self._add_rule("TEXT_{}", f"/[^<|]/ {text} | {bracket_first}")
            text = self._add_rule("TEXT_{}", f"/[^<]/ {text} | {bracket_first}")
        return text

    def _array(self, schema: Schema) -> str | None:
        bounds = _bounds(schema, "minItems", "maxItems")
        item_schema = schema.get("items", True)
        if bounds is None or not (item_schema is True or isinstance(item_schema, dict)):
            return None
        minimum, maximum = bounds
        if maximum == 0 or max(minimum, maximum or 0) > _MAX_COUNTED_ITEMS:
            return None
        item = self._value(item_schema)
        more = f"{max(minimum - 1, 0)},{'' if maximum is None else maximum - 1}"
        items = item if maximum == 1 else f"{item} ({_COMMA} {item}){{{more}}}"
        return f'"[" {items} "]"' if minimum else f'"[" ({items})? "]"'

    def _object(self, schema: Schema) -> str | None:
        parameters = Parameters({key: schema[key] for key in schema.keys() - {"$ref"}})
        # As for JSON, `properties` closes an object, unless the tool is lenient and lists none.
        is_closed = bool(dict_at(schema, "properties")) or (
            "properties" in schema and not self._lenient
        )
        others = schema.get("additionalProperties", not is_closed)
        if not parameters.named and others is not False:
            member = f"{_ANY_KEY} {self._value(others)}"
            return f'"{{" ({member} ({_COMMA} {member})*)? "}}"'
        if others is not False or len(parameters.writable) > MAX_UNORDERED:
            return None
        if not parameters.writable:
            return '"{" "}"'

        members = {
            key: f"{_key_literal(key)} {self._value(parameter.schema)}"
            for key, parameter in parameters.writable.items()
        }
        return f'"{{" {self._any_order(members, parameters.required, separator=_COMMA)} "}}"'

    def _any_value(self) -> str:
        if "any_value" not in self._reference_rules:
            self._reference_rules["any_value"] = ""  # Its arrays and objects refer back to it.
            self._reference_rules["any_value"] = " | ".join(self._by_type({}, set()))
        return "any_value"

    def _reference(self, target: Any) -> str:
        if id(target) not in self._reference_names:
            name = f"part_{len(self._reference_rules)}"
            self._reference_names[id(target)] = name
            self._reference_rules[name] = ""
            self._unwritten.append((name, target))
        return self._reference_names[id(target)]

    def _json(self, schema: Any) -> str:
        return self._json_value(Parameter(schema, self._root), self._root, lenient=self._lenient)


def _bounds(schema: Schema, lower: str, upper: str) -> tuple[int, int | None] | None:
    """Returns the values of two keywords that bound a count, or None if they are not valid."""
    minimum = schema.get(lower, 0)
    maximum = schema.get(upper, minimum)
    if type(minimum) is not int or type(maximum) is not int or not 0 <= minimum <= maximum:
        return None
    return minimum, schema.get(upper)


def _up_to(num_chars: int | None) -> str:
    return "/(?s:.*)/" if num_chars is None else f"/(?s:.{{0,{num_chars}}})/"


def _key_literal(key: str) -> str:
    """Returns the Lark for a key and its colon. The key is in quotes only if it must be."""
    has_plain_chars = all(map(BARE_KEY_CHAR.match, key)) and key == key.strip()
    is_bare = has_plain_chars and 0 < len(key) <= MAX_BARE_KEY_CHARS
    return lark_string(f"{key if is_bare else json.dumps(key, ensure_ascii=False)}:")

"""This module rewrites a tool's schema for templates that walk it, instead of printing its JSON.

Such a template knows `type`, `description`, `enum`, `items` and `properties`, and little else. It
would show a `$ref` or an `anyOf` as "any", or fail on it. Only the prompt gets the rewritten
schema: grammars and parsers use the client's.
"""

import json
from typing import Any

from ntx_gds.protocol.request import Json
from ntx_gds.sampling.schemas.references import resolve_ref

# References can multiply a schema's size. Past these limits, they are shown only by their type.
_MAX_SUBSCHEMAS = 2000
_MAX_DEPTH = 24

_DEFINITIONS = ("$defs", "definitions")
_UNIONS = ("anyOf", "oneOf")
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def plain_schema(root: Json) -> Json:
    """Returns a schema with its references inlined, and its simple unions resolved.

    A schema that has only the keywords which templates know comes back equal.
    """
    schema = _Simplifier(root).simplify(root, ancestors=(root,))
    variants = schema.get("oneOf", [])
    if variants and "properties" not in schema:  # Templates list one set of parameters.
        schema["properties"] = {}
        for variant in variants:
            schema["properties"] |= variant.get("properties", {})
    return schema


def typed_schema(schema: Json, depth: int = _MAX_DEPTH) -> Json:
    """Gives each part of a plain schema one type and a description, which some templates need."""
    schema_type = schema.get("type")
    if isinstance(schema_type, list):
        schema_type = next((name for name in schema_type if name != "null"), None)
    typed = {"description": ""} | schema
    typed["type"] = schema_type if isinstance(schema_type, str) else "any"
    if depth == 0:
        return typed
    if typed["type"] == "array":
        typed["items"] = typed_schema(schema.get("items", {}), depth - 1)
    if typed["type"] == "object":
        properties = schema.get("properties", {})
        typed["properties"] = {
            key: typed_schema(value, depth - 1) for key, value in properties.items()
        }
        typed.setdefault("required", [])
    return typed


class _Simplifier:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._subschemas_left = _MAX_SUBSCHEMAS

    def simplify(self, given: Any, ancestors: tuple[Any, ...]) -> Json:
        """`ancestors` are the schemas that lead to this one, by which recursion is seen."""
        if not isinstance(given, dict):  # It is a boolean schema, or a mistake.
            return {}
        self._subschemas_left -= 1
        ancestors = (*ancestors, given)
        schema = {key: value for key, value in given.items() if key not in _DEFINITIONS}
        _drop_mistakes(schema)
        self._simplify_parts(schema, ancestors)

        bases = [self.simplify(base, ancestors) for base in schema.pop("allOf", [])]
        if "$ref" in schema:
            bases.append(self._follow(schema.pop("$ref"), ancestors))
        for keyword in _UNIONS:
            if keyword in schema:
                variants = [self.simplify(variant, ancestors) for variant in schema.pop(keyword)]
                bases.append(_union(variants))
        for base in bases:
            schema = _merge(base, schema)

        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        _infer_type(schema)
        return schema

    def _simplify_parts(self, schema: Json, ancestors: tuple[Any, ...]) -> None:
        if "properties" in schema:
            schema["properties"] = {
                key: _with_choices_described(self.simplify(value, ancestors))
                for key, value in schema["properties"].items()
            }
        if isinstance(schema.get("additionalProperties"), dict):
            schema["additionalProperties"] = self.simplify(
                schema["additionalProperties"], ancestors
            )

        items = schema.pop("prefixItems", None) or schema.get("items")
        if isinstance(items, list):  # A tuple is shown as an array of any of its items.
            schema["items"] = _union([self.simplify(item, ancestors) for item in items])
        elif "items" in schema:
            schema["items"] = self.simplify(items, ancestors)

    def _follow(self, reference: Any, ancestors: tuple[Any, ...]) -> Json:
        target = resolve_ref(self._root, reference)
        if not isinstance(target, dict):
            return {}
        is_recursive = any(target is ancestor for ancestor in ancestors)
        if is_recursive or self._subschemas_left <= 0 or len(ancestors) > _MAX_DEPTH:
            outline = {"type": target["type"]} if "type" in target else {}
            _drop_mistakes(outline)
            return outline
        return self.simplify(target, ancestors)


def _drop_mistakes(schema: Json) -> None:
    """Removes the keywords whose values have a type that they cannot have."""
    expected_types: dict[str, type | tuple[type, ...]] = {
        "type": (str, list),
        "description": str,
        "properties": dict,
        "required": list,
        "enum": list,
        "prefixItems": list,
        "allOf": list,
        "anyOf": list,
        "oneOf": list,
    }
    for keyword, expected in expected_types.items():
        if keyword in schema and not isinstance(schema[keyword], expected):
            del schema[keyword]


def _union(variants: list[Json]) -> Json:
    """Returns the simplest schema that allows any of the variants."""
    others = [variant for variant in variants if variant.get("type") != "null"]
    if others and len(others) < len(variants):
        return _union(others) | {"nullable": True}
    if not variants:
        return {}
    if all(variant == variants[0] for variant in variants):
        return variants[0]
    if all(variant.keys() == {"type", "enum"} for variant in variants):
        merged = {"enum": [value for variant in variants for value in variant["enum"]]}
        _infer_type(merged)
        return merged
    return {"oneOf": variants}


def _merge(base: Json, schema: Json) -> Json:
    """Returns a schema with the keywords of both. Those of `schema` win."""
    merged = base | schema
    if "properties" in base and "properties" in schema:
        merged["properties"] = base["properties"] | schema["properties"]
    if "required" in base and "required" in schema:
        merged["required"] = base["required"] + schema["required"]
    return merged


def _infer_type(schema: Json) -> None:
    """Sets `type` where the other keywords imply one. A type beside null becomes `nullable`."""
    schema_type = schema.get("type")
    if isinstance(schema_type, list) and len(schema_type) == 2 and "null" in schema_type:
        schema["type"] = schema_type[1 - schema_type.index("null")]
        schema["nullable"] = True
    elif schema_type is None:
        value_types = {_TYPE_NAMES[type(value)] for value in schema.get("enum", [])}
        if len(value_types) == 1:
            schema["type"] = value_types.pop()
        elif "properties" in schema:
            schema["type"] = "object"
        elif "items" in schema:
            schema["type"] = "array"


def _with_choices_described(schema: Json) -> Json:
    """Templates list only the values of a string, so other values go into the description."""
    values = schema.get("enum", [])
    if all(isinstance(value, str) for value in values):
        return schema
    choices = ", ".join(json.dumps(value, ensure_ascii=False) for value in values)
    description = f"{schema.get('description', '')} One of: {choices}."
    return schema | {"description": description.lstrip()}

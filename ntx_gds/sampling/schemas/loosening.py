"""This module loosens a schema that cannot be enforced, for a tool that is not strict.

llguidance passes over keywords that it does not know. But it fails on a known keyword whose value
is beyond it, such as a pattern with a lookahead, or the bounds of a 64-bit integer.
"""

import copy
from collections.abc import Callable, Iterator

from ntx_gds.sampling.schemas.keywords import (
    DEFINITIONS,
    TYPES,
    Schema,
    dict_at,
    list_at,
    subschemas,
)

# Each of these keywords is tried by itself, on a value of the type that it limits.
_LIMITED_TYPES = {
    "pattern": "string",
    "format": "string",
    "minLength": "string",
    "maxLength": "string",
    "minimum": "number",
    "maximum": "number",
    "exclusiveMinimum": "number",
    "exclusiveMaximum": "number",
    "multipleOf": "number",
    "minItems": "array",
    "maxItems": "array",
    "patternProperties": "object",
}


def looser_schemas(schema: Schema, can_enforce: Callable[[Schema], bool]) -> Iterator[Schema]:
    """Yields the schema of a tool's arguments, and then versions that each enforce less of it."""
    yield schema

    pruned = copy.deepcopy(schema)
    _drop_unenforceable_limits(pruned, can_enforce)
    yield pruned

    properties = {name: _only_type(value) for name, value in dict_at(schema, "properties").items()}
    if properties:
        required = [name for name in properties if name in list_at(schema, "required")]
        yield {"type": "object", "properties": properties, "required": required}


def _drop_unenforceable_limits(schema: object, can_enforce: Callable[[Schema], bool]) -> None:
    """Changes a schema in place, at every depth."""
    if not isinstance(schema, dict):
        return
    for _, child in subschemas(schema):
        _drop_unenforceable_limits(child, can_enforce)
    for keyword in DEFINITIONS:
        for child in dict_at(schema, keyword).values():
            _drop_unenforceable_limits(child, can_enforce)

    for keyword in _LIMITED_TYPES.keys() & schema.keys():
        value_type = _LIMITED_TYPES[keyword]
        if value_type == "number" and schema.get("type") == "integer":
            value_type = "integer"
        if not can_enforce({"type": value_type, keyword: schema[keyword]}):
            del schema[keyword]
            if keyword == "patternProperties":  # The keys that it allowed must stay allowed.
                schema["additionalProperties"] = True


def _only_type(schema: object) -> Schema:
    if isinstance(schema, dict) and schema.get("type") in TYPES:
        return {"type": schema["type"]}
    return {}

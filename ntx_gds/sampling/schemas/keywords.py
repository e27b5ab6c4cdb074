"""This module knows JSON Schema's keywords, and which of them hold further schemas.

Any other keyword holds data, as `const` and `default` do, and is never searched for schemas. A
schema may be sloppy, so a keyword whose value has the wrong type counts as absent.
"""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

# The value of each of these is a schema, or a list of schemas.
SCHEMA_HOLDERS = frozenset(
    {
        *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
        *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    }
)
# The value of each of these maps names to schemas.
SCHEMA_MAPS = frozenset({"properties", "patternProperties", "dependentSchemas"})
DEFINITIONS = frozenset({"$defs", "definitions"})

# These are all the keywords that limit a value.
CONSTRAINTS = frozenset(
    {
        *SCHEMA_HOLDERS,
        *SCHEMA_MAPS,
        *("type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef"),
        *("required", "dependentRequired", "dependencies", "minProperties", "maxProperties"),
        *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
        *("minLength", "maxLength", "pattern", "format"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    }
)


def dict_at(schema: Schema, keyword: str) -> dict[str, Any]:
    """Returns the value of a keyword that should hold an object."""
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def list_at(schema: Schema, keyword: str) -> list[Any]:
    """Returns the value of a keyword that should hold an array."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def listed_values(schema: Schema) -> list[Any] | None:
    """Returns the values in a schema's `const` or `enum`, or None if it has neither."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def subschemas(schema: Schema) -> Iterator[tuple[str, Any]]:
    """Yields what stands in each place for a schema, with its path, such as `properties.age`."""
    for keyword, value in schema.items():
        if keyword in SCHEMA_MAPS:
            for name, member in dict_at(schema, keyword).items():
                yield f"{keyword}.{name}", member
        elif keyword in SCHEMA_HOLDERS and isinstance(value, list):
            for index, member in enumerate(value):
                yield f"{keyword}[{index}]", member
        elif keyword in SCHEMA_HOLDERS:
            yield keyword, value

"""This module refuses what was meant as a schema, but would not be enforced as one.

JSON Schema ignores keys that it does not know. So {"age": "integer"} is a valid schema that allows
anything, and so is an example of the answer, or a map of properties without `properties`.
"""

import json
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.sampling.schemas.keywords import CONSTRAINTS, DEFINITIONS, TYPES, Schema, subschemas
from ntx_gds.sampling.schemas.references import References

_TEXT_ANNOTATIONS = frozenset({"title", "description", "id"})
_ANNOTATIONS = frozenset(
    {
        *("default", "examples", "deprecated", "readOnly", "writeOnly", "definitions"),
        *("contentEncoding", "contentMediaType", "contentSchema"),
        # OpenAPI, Gemini, Ajv and editors add these, without the prefix of an extension.
        *("nullable", "example", "discriminator", "externalDocs", "xml", "propertyOrdering"),
        *("errorMessage", "markdownDescription", "enumNames", "enumDescriptions", "tsType"),
    }
)
_EXTENSION_PREFIXES = ("x-", "X-", "x_", "$", "@", "_")
# Beside one of these, a key that is no keyword cannot be a property that has lost its place.
_SHAPE_KEYWORDS = frozenset({"properties", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"})
# Too many ordinary words are close to the keywords that are left out.
_KEYWORD_BY_SPELLING = {
    keyword.lower().removeprefix("$"): keyword
    for keyword in CONSTRAINTS - {"not", "if", "then", "else"}
}
_MIN_LIKENESS = 0.85
_MAX_QUOTED_CHARS = 60


def refuse_mistakes(root: Schema) -> None:
    """Raises an error for the first part of a schema that is no schema, and shows the remedy."""
    if root.keys() & DEFINITIONS and not root.keys() & CONSTRAINTS:
        raise NtxError(
            "The schema only has definitions, so nothing would be enforced. "
            'Refer to one, as in "$ref": "#/$defs/Name".'
        )
    references = References(root)
    seen_ids = set()
    pending: list[tuple[str, Any]] = [("", root)]
    while pending:
        path, schema = pending.pop()
        if isinstance(schema, bool) or id(schema) in seen_ids:
            continue
        seen_ids.add(id(schema))
        _check_one(schema, path)

        prefix = f"{path}." if path else ""
        members = [(prefix + step, member) for step, member in subschemas(schema)]
        target = references.target(schema)
        if target is not None:
            members.append((schema["$ref"], target))
        pending += reversed(members)


def _check_one(schema: Any, path: str) -> None:
    subject = f"The part at {path!r:.200}" if path else "This"
    if not isinstance(schema, dict):
        raise NtxError(
            f"{subject} is not a JSON schema, but {_quote(schema)}. "
            f"Write it like {json.dumps(_guess_schema(schema))}."
        )

    strays = [key for key in schema if _is_stray(key, schema[key], is_root=not path)]
    for key in strays:
        keyword = _closest_keyword(key[:_MAX_QUOTED_CHARS])
        if keyword and keyword not in schema and not _may_be_property(schema, key):
            raise NtxError(
                f"{subject} is not a JSON schema that can be enforced, since {_quote(key)} is no "
                f'keyword. Write "{keyword}", or start a key of your own with "x-".'
            )

    limits_nothing = (schema.keys() & CONSTRAINTS).issubset(strays)
    for key in strays:
        if limits_nothing or _may_be_property(schema, key):
            properties = {key[:_MAX_QUOTED_CHARS]: _guess_schema(schema[key])}
            remedy = {"type": "object", "properties": properties, "required": list(properties)}
            raise NtxError(
                f"{subject} is not a JSON schema, so {_quote(key)} would not be enforced. "
                f"Write it like {json.dumps(remedy)}."
            )

    stated = schema.get("type", [])
    for name in stated if isinstance(stated, list) else [stated]:
        if name not in TYPES:
            raise NtxError(
                f"{subject} is not a JSON schema, since {_quote(name)} is no type. "
                f"Use one of {', '.join(TYPES)}."
            )


def _is_stray(key: str, value: Any, *, is_root: bool) -> bool:
    """Tells whether a key is neither a keyword, nor an annotation, nor an extension."""
    if key in _TEXT_ANNOTATIONS:
        # {"title": "string"} asks for a title.
        return isinstance(value, dict | list | int | float) or (is_root and value in TYPES)
    if key in ("type", "format", "pattern", "required"):
        return isinstance(value, dict)
    is_extension = key.startswith(_EXTENSION_PREFIXES) or ":" in key
    return not (key in CONSTRAINTS or key in _ANNOTATIONS or is_extension)


def _may_be_property(schema: Schema, key: str) -> bool:
    """Tells whether a stray key reads as a property that belongs under `properties`."""
    if schema.keys() & _SHAPE_KEYWORDS:
        return False
    stated = schema.get("type", "object")
    if stated != "object" and not isinstance(stated, dict):
        return False
    if _closest_keyword(key[:_MAX_QUOTED_CHARS]) == "type" and schema[key] in TYPES:
        return False
    return _type_named_by(schema[key]) is not None


@lru_cache(1024)
def _closest_keyword(key: str) -> str | None:
    """Returns the keyword that a key misspells, if there is one."""
    spelling = key.lower().replace("_", "").replace("-", "").strip()
    for candidate, keyword in _KEYWORD_BY_SPELLING.items():
        # The ratio below is too strict for two swapped letters in a short word.
        if len(candidate) == len(spelling) and _differ_by_a_swap(candidate, spelling):
            return keyword
    matches = get_close_matches(spelling, _KEYWORD_BY_SPELLING, n=1, cutoff=_MIN_LIKENESS)
    return _KEYWORD_BY_SPELLING[matches[0]] if matches else None


def _differ_by_a_swap(first: str, second: str) -> bool:
    differences = [pair for pair in zip(first, second, strict=True) if pair[0] != pair[1]]
    return len(differences) == 2 and differences[0] == differences[1][::-1]


def _type_named_by(value: Any) -> str | None:
    """Returns the type in a value such as "integer" or {"type": "integer"}."""
    name = value.get("type") if isinstance(value, dict) else value
    return str(name) if name in TYPES else None


def _guess_schema(value: Any) -> Schema:
    """Returns a schema for what may be a type's name, a schema or an example."""
    type_of_example = {dict: "object", list: "array", bool: "boolean", int: "integer"}
    type_of_example[float] = "number"
    return {"type": _type_named_by(value) or type_of_example.get(type(value), "string")}


def _quote(value: Any) -> str:
    """Returns the start of a value as JSON, whose escapes keep control characters harmless."""
    return json.dumps(value)[:_MAX_QUOTED_CHARS]

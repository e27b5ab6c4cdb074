"""This module takes a schema out of the wrappers in which OpenAI's API carries one.

JSON Schema ignores keys that it does not know, so a wrapper is a schema that allows anything. A
real schema is never taken for a wrapper, since it has a keyword that no wrapper has.
"""

from typing import Any

from ntx_gds.sampling.schemas.keywords import CONSTRAINTS, Schema, dict_at

_FORMAT_TYPES = ("json_schema", "json_object")
_WRAPPER_TYPES = (*_FORMAT_TYPES, "function")
# The last two are the names that Anthropic's tools and MCP's have for their parameters.
_PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema")


def unwrap(given: Any) -> Any:
    """Returns the schema inside any wrappers. Whatever is no wrapper is returned as it is."""
    while isinstance(given, dict):
        inner = _unwrap_once(given)
        if inner is None:
            break
        given = inner
    return given


def arguments_of(parameters: Schema | None) -> Schema:
    """Returns the schema of a function's arguments. If it lists none, it takes none."""
    schema = parameters or {"additionalProperties": False}
    inner = unwrap(schema)
    # What describes no object is not wrapped, but is a sloppy parameter that is called `schema`.
    if isinstance(inner, dict) and (inner.get("type") == "object" or "properties" in inner):
        schema = inner
    keywords = schema.keys() & CONSTRAINTS
    lists_nothing = schema.get("properties") == {} and not schema.get("required")
    if lists_nothing and keywords <= {"type", "properties", "required"}:
        schema = schema | {"additionalProperties": False}
    return schema | {"type": "object"}


def _unwrap_once(given: Schema) -> Any:
    """Returns what is inside one wrapper, or None if this is no wrapper."""
    wrapper_type = given.get("type")
    keywords = given.keys() & CONSTRAINTS
    if wrapper_type in _WRAPPER_TYPES:
        keywords.remove("type")
    if _is_format(given.get("format")):
        keywords.remove("format")
    if keywords:
        return None

    # A request keeps its format in `response_format`, or for the Responses API in `text.format`.
    formats = [given.get("response_format"), given.get("format")]
    formats.append(dict_at(given, "text").get("format"))
    for response_format in formats:
        if _is_format(response_format):
            return response_format

    if not isinstance(given.get("name", ""), str):
        return None  # This is a map of properties, one of which is called `name`.
    for key in ("json_schema", "schema"):
        if isinstance(given.get(key), dict | bool):
            return given[key]
    if wrapper_type == "json_object":
        return {"type": "object"}
    if wrapper_type == "function":
        return _parameters(dict_at(given, "function") or given) or arguments_of(None)
    return _parameters(given) if "name" in given else None


def _is_format(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in _FORMAT_TYPES


def _parameters(function: Schema) -> Schema | None:
    for key in _PARAMETER_KEYS:
        if isinstance(function.get(key), dict):
            return arguments_of(function[key])
    return None

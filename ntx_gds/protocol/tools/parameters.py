"""This module reads a tool's JSON schema, for the formats that write each argument between tags.

Those formats write a string raw, without quotes, and any other value as JSON. So the text `12` is
the string "12" under {"type": "string"}, but the number 12 under {"type": "integer"}. The parser
asks a `Parameter` which it is. The grammar asks whether it can enforce the schema on raw text.

The schema comes from the client unchecked, so any keyword may hold a value of the wrong type.
"""

from functools import cached_property
from typing import Any, NamedTuple

from ntx_gds.protocol.tools.json_repair import PYTHON_LITERALS, repair_json
from ntx_gds.protocol.validation.body import parse_json
from ntx_gds.sampling.schemas.keywords import Schema, listed_values
from ntx_gds.sampling.schemas.references import resolve_ref

_JSON_TYPES = {
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}

_TYPE_KEYWORDS = {"type", "enum", "const"}
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_LENGTH_KEYWORDS = {"minLength", "maxLength"}
# The grammar of a raw string cannot enforce these.
_COMPLEX_KEYWORDS = {"pattern", "format", "not", "if", "$ref", *_COMBINATORS}
_MAX_FREE_MINIMUM = 64
_MAX_SUBSCHEMAS = 1024  # No more are followed for one parameter. The rest may be anything.


class LengthBounds(NamedTuple):
    """Holds a string's `minLength` and `maxLength`, in characters."""

    minimum: int
    maximum: int | None


class _Alternative(NamedTuple):
    """Holds one of the schemas that a reference or a union leads to."""

    schema: Any
    complete: bool  # No keyword that was passed on the way to it limits the value further.


class Parameters:
    """Holds the parameters of one function. Indexing gives the parameter for any key.

    `schema` is the object's schema: `root` itself, or what `root` refers to.
    """

    def __init__(self, root: Schema, *, is_strict: bool = False) -> None:
        self.root = root
        self.is_strict = is_strict
        self.schema = root
        if "properties" not in root:
            target = resolve_ref(root, root.get("$ref"))
            if isinstance(target, dict):
                self.schema = target

        self.required: list[str] = []
        required = self.schema.get("required")
        if isinstance(required, list):
            self.required = [key for key in required if isinstance(key, str)]

        self.additional = Parameter(self.schema.get("additionalProperties", True), root)
        self.named: dict[str, Parameter] = {}
        properties = self.schema.get("properties")
        if isinstance(properties, dict):
            self.named = {key: Parameter(schema, root) for key, schema in properties.items()}
        for key in self.required:
            self.named.setdefault(key, self.additional)

    @cached_property
    def writable(self) -> dict[str, "Parameter"]:
        """Gives the named parameters, less the optional ones whose schema allows no value."""
        required = set(self.required)
        return {
            key: parameter
            for key, parameter in self.named.items()
            if parameter.schema is not False or key in required
        }

    def __getitem__(self, key: str) -> "Parameter":
        return self.named.get(key, self.additional)


class Parameter:
    """Says which values one parameter may have. References in `schema` point into `root`."""

    def __init__(self, schema: Any, root: Schema) -> None:
        self.schema = schema
        self._root = root

    @cached_property
    def types(self) -> frozenset[str]:
        """Gives the JSON types that a value may have."""
        types: set[str] = set()
        for alternative in self._alternatives:
            types |= allowed_types(alternative.schema)
        return frozenset(types)

    @cached_property
    def enum_strings(self) -> list[str]:
        """Gives the strings that the schema lists in `enum` or `const`."""
        strings = []
        for schema in self._string_schemas():
            values = listed_values(schema) or []
            strings += [value for value in values if isinstance(value, str)]
        return strings

    @cached_property
    def length_bounds(self) -> LengthBounds | None:
        """Gives the bounds on a string that is not listed, or None if there can be none."""
        schemas = self._free_string_schemas()
        if not schemas:
            return None
        return LengthBounds(schemas[0].get("minLength", 0), schemas[0].get("maxLength"))

    @property
    def min_length(self) -> int:
        """Gives the fewest characters that a string written as raw text may have."""
        if self.takes_any_string or not self.length_bounds:
            return 0
        return self.length_bounds.minimum

    @property
    def is_free_text(self) -> bool:
        """Tells whether a string written as raw text has no limit but a small `min_length`."""
        if self.takes_any_string:
            return True
        bounds = self.length_bounds
        return bounds is not None and bounds.maximum is None and bounds.minimum <= _MAX_FREE_MINIMUM

    @cached_property
    def takes_any_string(self) -> bool:
        """Tells whether every string is valid, whichever other values are."""
        limits = _COMPLEX_KEYWORDS | _LENGTH_KEYWORDS | {"enum", "const"}
        return self.schema is True or any(
            complete and "string" in allowed_types(schema) and not schema.keys() & limits
            for schema, complete in self._alternatives
        )

    @cached_property
    def is_simple_string(self) -> bool:
        """Tells whether `enum_strings` alone, or `length_bounds` alone, says all the schema does.

        The schema may also allow null, as long as the text `null` is not too short for the bounds.
        """
        for alternative in self._alternatives:
            if not alternative.complete or not _has_only_simple_limits(alternative.schema):
                return False
        if not self.types <= {"string", "null"}:
            return False

        num_string_rules = len(self._free_string_schemas())
        if self.enum_strings:
            num_string_rules += 1
        if num_string_rules != 1:
            return False

        if "null" in self.types and self.length_bounds:
            return self.length_bounds.minimum <= len("null")
        return True

    def parse_value(self, text: str) -> Any:
        """Returns the value that raw text stands for. Text that fits no other type is a string."""
        if text in self.enum_strings:
            return text
        stripped = text.strip()
        repaired = repair_json(text)
        if repaired is None:
            return text
        value = parse_json(repaired)
        if "string" not in self.types:
            return value
        if repaired != stripped and stripped not in PYTHON_LITERALS:
            return text  # What may be a string is not repaired into something else.

        value_type = _JSON_TYPES[type(value)]
        if value_type == "string":  # The quotes are part of a raw string.
            return text
        fits = value_type in self.types or (value_type == "integer" and "number" in self.types)
        return value if fits else text

    def _string_schemas(self) -> list[Schema]:
        return [schema for schema, _ in self._alternatives if "string" in allowed_types(schema)]

    def _free_string_schemas(self) -> list[Schema]:
        """Returns the alternatives that allow strings without listing them."""
        return [schema for schema in self._string_schemas() if listed_values(schema) is None]

    @cached_property
    def _alternatives(self) -> list[_Alternative]:
        """Follows references and unions, depth first, to the schemas that lead no further."""
        alternatives = []
        stack = [_Alternative(self.schema, complete=True)]
        seen_ids: set[int] = set()
        while stack:
            schema, complete = stack.pop()
            if not isinstance(schema, dict) or len(seen_ids) == _MAX_SUBSCHEMAS:
                alternatives.append(_Alternative({}, complete=False))
                continue
            if id(schema) in seen_ids:
                continue
            seen_ids.add(id(schema))

            subschemas = self._subschemas(schema)
            if not subschemas:
                alternatives.append(_Alternative(schema, complete))
                continue
            # One of these keywords is the reference or the union. Any second one is lost below it.
            num_keywords = len(schema.keys() & (_COMPLEX_KEYWORDS | _LENGTH_KEYWORDS))
            is_intersection = "allOf" in schema and len(subschemas) > 1
            stays_complete = complete and num_keywords == 1 and not is_intersection
            for subschema in reversed(subschemas):
                stack.append(_Alternative(subschema, stays_complete))
        return alternatives

    def _subschemas(self, schema: Schema) -> list[Any]:
        """Returns what a schema refers to or combines, unless it states its own type."""
        if schema.keys() & _TYPE_KEYWORDS:
            return []
        subschemas = []
        if "$ref" in schema:
            subschemas.append(resolve_ref(self._root, schema["$ref"]))
        for keyword in _COMBINATORS:
            members = schema.get(keyword)
            if isinstance(members, list):
                subschemas += members
        return subschemas


def allowed_types(schema: Schema) -> set[str]:
    """Returns the JSON types that both `type` and any listed values allow."""
    stated = schema.get("type", list(_JSON_TYPES.values()))
    if not isinstance(stated, list):
        stated = [stated]
    types = {name for name in stated if isinstance(name, str)}

    values = listed_values(schema)
    if values is None:
        return types
    if "number" in types:
        types.add("integer")
    return types & {_JSON_TYPES[type(value)] for value in values}


def _has_only_simple_limits(schema: Schema) -> bool:
    """Tells whether a schema limits strings by at most one of `enum`, `const` and valid lengths."""
    if schema.keys() & _COMPLEX_KEYWORDS:
        return False
    bounds = [schema[keyword] for keyword in _LENGTH_KEYWORDS if keyword in schema]
    if not all(type(bound) is int and bound >= 0 for bound in bounds):
        return False
    num_limits = len(schema.keys() & {"enum", "const"})
    if bounds:
        num_limits += 1
    return num_limits <= 1

"""A group is all the schemas that describe one value, through `$ref`, `allOf` and the like.

A schema's keywords say nothing of the others in its group. So whether an object may have a key is
a question for the whole group.
"""

from collections.abc import Callable, Iterable
from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.sampling.schemas.keywords import CONSTRAINTS, Schema, dict_at, list_at, listed_values
from ntx_gds.sampling.schemas.references import References

# This maps each schema's `id()` to the schema, since a dict cannot be the member of a set.
Group = dict[int, Schema]
# Each part of a schema applies together with the others. A part is a list of alternatives.
Parts = dict[str, list[Any]]

MAX_STEPS = 1_000_000

_OWN_KEYWORDS = CONSTRAINTS - {"$ref", "allOf", "anyOf", "oneOf"}


class TooIntricateError(NtxError):
    """Reports a schema whose parts combine in too many ways to be worked through."""


class GroupFinder:
    """Finds the groups in one schema, and limits the work that is spent on it."""

    def __init__(self, root: Schema) -> None:
        self.references = References(root)
        self._num_steps = 0

    def count_steps(self, num_steps: int) -> None:
        """Counts work. Raises a TooIntricateError once there has been too much."""
        self._num_steps += num_steps
        if self._num_steps > MAX_STEPS:
            raise TooIntricateError(
                "The schema's parts combine in too many ways, or its references chain too deeply. "
                "Simplify it."
            )

    def parts(self, schema: Schema) -> Parts:
        """Returns the further schemas that a schema applies to its own value, by their paths."""
        parts: Parts = {}
        if "$ref" in schema:
            parts["$ref"] = [self.references.target(schema)]
        for index, member in enumerate(list_at(schema, "allOf")):
            parts[f"allOf[{index}]"] = [member]
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                parts[keyword] = list_at(schema, keyword)
        for keyword in ("then", "else"):
            if keyword in schema:
                parts[keyword] = [schema[keyword]]
        for keyword in ("dependentSchemas", "dependencies"):
            if keyword in schema:
                parts[keyword] = list(dict_at(schema, keyword).values())
        return parts

    def possible(self, schemas: Iterable[Any]) -> Group:
        """Returns the schemas that may apply to a value if these do, in any of its alternatives."""
        return self._collect(schemas, self._possible_members)

    def certain(self, schemas: Iterable[Any]) -> Group:
        """Returns the schemas that always apply to a value if these do."""
        return self._collect(schemas, self._certain_members)

    def _possible_members(self, schema: Schema) -> list[Any]:
        return [member for part in self.parts(schema).values() for member in part]

    def _certain_members(self, schema: Schema) -> list[Any]:
        return [self.references.target(schema), *list_at(schema, "allOf")]

    def _collect(self, schemas: Iterable[Any], members: Callable[[Schema], list[Any]]) -> Group:
        reached: Group = {}
        pending = list(schemas)
        for schema in pending:  # The list grows meanwhile.
            self.count_steps(1)
            if isinstance(schema, dict) and id(schema) not in reached:
                reached[id(schema)] = schema
                pending += members(schema)
        return group_of(reached.values())


def group_of(schemas: Iterable[Schema]) -> Group:
    """Makes a group, without the schemas that only lead to others."""
    return {id(schema): schema for schema in schemas if schema.keys() & _OWN_KEYWORDS}


def any_has(group: Group, *keywords: str) -> bool:
    """Tells whether any schema of a group has any of the keywords."""
    return any(keyword in schema for schema in group.values() for keyword in keywords)


def lists_containers(group: Group) -> bool:
    """Tells whether a group spells out an object or an array, which may have any keys."""
    values = (value for schema in group.values() for value in listed_values(schema) or [])
    return any(isinstance(value, dict | list) for value in values)


def required_names(group: Group) -> list[str]:
    """Returns the names that any schema of a group requires."""
    names = (name for schema in group.values() for name in list_at(schema, "required"))
    return [name for name in names if isinstance(name, str)]


def known_names(group: Group) -> list[str] | None:
    """Returns the names that a group lists or requires, or None if it allows any others.

    Names that match `patternProperties` are not counted as others.
    """
    listed = [name for schema in group.values() for name in dict_at(schema, "properties")]
    names = list(dict.fromkeys(listed + required_names(group)))
    for schema in group.values():
        for keyword in ("additionalProperties", "unevaluatedProperties", "propertyNames"):
            if schema.get(keyword, False) is not False:
                return None
        min_properties = schema.get("minProperties")
        if isinstance(min_properties, int) and min_properties > len(names):
            return None
    return names


def omits_type(group: Group) -> bool:
    """Tells whether a group leaves its value's type to be implied by `properties` or `items`."""
    return not any_has(group, "type", "enum", "const")

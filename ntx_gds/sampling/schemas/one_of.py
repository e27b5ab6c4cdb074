"""This module proves that what we generate for one branch of a `oneOf` fits no other branch.

llguidance has such a proof too, but it would see only the closed branches. Two of those may
exclude each other where the author's open ones overlap, and the answer must suit the author's.
"""

from itertools import permutations
from typing import Any, NamedTuple

from ntx_gds.sampling.schemas.groups import (
    Group,
    GroupFinder,
    any_has,
    known_names,
    lists_containers,
    omits_type,
    required_names,
)
from ntx_gds.sampling.schemas.keywords import TYPES, Schema, dict_at, list_at, listed_values


class _Branch(NamedTuple):
    """Holds what is sure about one branch."""

    valid_types: set[str]
    generated_types: set[str]
    required: set[str]
    generated_names: set[str] | None  # This is None if we may generate any key.
    tags: dict[str, set[Any]]  # These are the properties that have a few constants as values.


class OneOf:
    """Examines the `oneOf` of a schema. `peers` may apply to the value beside any branch."""

    def __init__(self, finder: GroupFinder, schema: Schema, peers: Group) -> None:
        self._finder = finder
        self._schema = schema
        self._branches = [self._describe(branch, peers) for branch in list_at(schema, "oneOf")]

        # Pydantic does not require a discriminator that has a default, but needs it to parse.
        self.names_to_require: list[str] = []
        name = dict_at(schema, "discriminator").get("propertyName")
        is_tag = isinstance(name, str) and all(name in branch.tags for branch in self._branches)
        if is_tag and any(name not in branch.required for branch in self._branches):
            self.names_to_require = [str(name)]

    def is_exclusive(self) -> bool:
        """Tells whether it is safe to enforce the closed branches as an `anyOf`."""
        return all(self._excludes(*pair) for pair in permutations(self._branches, 2))

    def _excludes(self, taken: _Branch, other: _Branch) -> bool:
        shared_types = taken.generated_types & other.valid_types
        if shared_types != {"object"}:
            self._finder.count_steps(1)
            return not shared_types

        required = taken.required.union(other.required, self.names_to_require)
        self._finder.count_steps(1 + len(required))
        if taken.generated_names is not None and not other.required <= taken.generated_names:
            return True
        tag_names = required & taken.tags.keys() & other.tags.keys()
        return any(taken.tags[name].isdisjoint(other.tags[name]) for name in tag_names)

    def _describe(self, branch: Any, peers: Group) -> _Branch:
        own = self._finder.certain([branch])
        certain = own | self._finder.certain([self._schema])
        possible = peers | self._finder.possible([branch])
        self._finder.count_steps(sum(len(dict_at(s, "properties")) + 1 for s in possible.values()))

        valid_types = _types(certain)
        generated_types = valid_types
        generated_names = None
        lists_properties = any(isinstance(s.get("properties"), dict) for s in own.values())
        if lists_properties and not lists_containers(possible):
            if omits_type(possible):
                generated_types = {"object"}
            names = known_names(possible)
            if names is not None and not any_has(possible, "patternProperties"):
                generated_names = set(names)
        required = set(required_names(certain))
        return _Branch(valid_types, generated_types, required, generated_names, self._tags(own))

    def _tags(self, group: Group) -> dict[str, set[Any]]:
        tags = {}
        for schema in group.values():
            for name, member in dict_at(schema, "properties").items():
                for value_schema in self._finder.certain([member]).values():
                    values = listed_values(value_schema)
                    self._finder.count_steps(len(values or []))
                    if values and not any(isinstance(value, dict | list) for value in values):
                        tags[name] = set(values)
        return tags


def _types(group: Group) -> set[str]:
    """Returns the types that a group allows. An integer counts as a number."""
    types = set(TYPES) - {"integer"}
    for schema in group.values():
        stated = schema.get("type", list(TYPES))
        names = stated if isinstance(stated, list) else [stated]
        types &= {"number" if name == "integer" else str(name) for name in names}
        values = listed_values(schema)
        if values is not None:
            types &= {_type_of(value) for value in values}
    return types


def _type_of(value: Any) -> str:
    names = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    return names.get(type(value), "number")

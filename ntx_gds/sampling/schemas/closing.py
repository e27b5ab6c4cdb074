"""This module closes a schema's objects, so that one that lists `properties` has only those.

In JSON Schema an object may have any further keys, and a model invents them without end. But
`additionalProperties: false` sees only the `properties` beside it, so adding that alone would
leave nothing that fits this schema:

    {"allOf": [{"properties": {"a": A}}, {"properties": {"b": B}, "required": ["b"]}]}

So each schema also lists the names of its peers, which are the other schemas of its group:

    {"properties": {"a": A, "b": true}, "additionalProperties": false}

The branches of a union are not each other's peers. A definition is copied for each set of peers
that it has. Every change only narrows the schema, so whatever fits the result fits the original.
"""

import json
from collections import deque
from typing import Any

from ntx_gds.sampling.schemas.groups import (
    Group,
    GroupFinder,
    Parts,
    TooIntricateError,
    any_has,
    group_of,
    known_names,
    lists_containers,
    omits_type,
)
from ntx_gds.sampling.schemas.keywords import CONSTRAINTS, Schema, dict_at, list_at
from ntx_gds.sampling.schemas.one_of import OneOf

_ITEM_KEYWORDS = ("items", "prefixItems", "additionalItems")
_MEMBER_KEYWORDS = ("properties", "patternProperties", "additionalProperties", *_ITEM_KEYWORDS)
_STEPS_PER_COPY = 10
_CHARS_PER_STEP = 4


def close_objects(root: Schema, *, lenient: bool) -> Schema:
    """Returns a closed copy of a schema, without its annotations.

    With `lenient` nothing is refused, and the branches of a `oneOf` may overlap. An object
    that lists no key at all then stays open.
    """
    try:
        return _Closer(root, lenient).run()
    except TooIntricateError:
        if lenient:
            return root
        raise


class _Closer:
    """Copies one schema. Where `peers` is None, a copy is left as open as the original."""

    def __init__(self, root: Schema, lenient: bool) -> None:
        self._root = root
        self._lenient = lenient
        self._finder = GroupFinder(root)
        self._definition_names: dict[tuple[int, frozenset[int] | None], str] = {}
        # Definitions wait here, since a chain of references may be too long for recursion.
        self._pending: deque[tuple[str, Any, Group | None]] = deque()

    def run(self) -> Schema:
        closed: Schema = self._copy(self._root, peers={})
        definitions = {}
        while self._pending:
            name, target, peers = self._pending.popleft()
            self._finder.count_steps(len(json.dumps(target)) // _CHARS_PER_STEP)
            definitions[name] = self._copy(target, peers)
        if definitions:
            closed["$defs"] = definitions
        if "$schema" in self._root:
            closed["$schema"] = self._root["$schema"]
        return closed

    def _copy(self, schema: Any, peers: Group | None) -> Any:
        if not isinstance(schema, dict):
            return schema
        self._finder.count_steps(_STEPS_PER_COPY + len(peers or {}))
        group = None
        if peers is not None and schema.keys() & {*_MEMBER_KEYWORDS, "unevaluatedProperties"}:
            group = peers | self._finder.possible([schema])
            if lists_containers(group):
                group = None
                peers = None

        parts = self._finder.parts(schema)
        copy = {keyword: value for keyword, value in schema.items() if keyword in CONSTRAINTS}
        if not self._lenient:
            _replace_unevaluated(copy, parts)
        self._copy_members(schema, copy, group)
        copy = self._copy_parts(schema, copy, parts, peers)
        if group is None:
            return copy
        if isinstance(schema.get("properties"), dict):
            return self._close(copy, group)
        has_items = any(keyword in schema for keyword in _ITEM_KEYWORDS)
        if has_items and omits_type(group) and not any_has(group, "properties"):
            return {"type": "array"} | copy
        return copy

    def _close(self, copy: Schema, group: Group) -> Schema:
        if omits_type(group):
            copy = {"type": "object"} | copy
        self._finder.count_steps(sum(len(dict_at(peer, "properties")) for peer in group.values()))
        names = known_names(group)
        if names is None or "additionalProperties" in copy:
            return copy
        if self._lenient and not names and not any_has(group, "patternProperties"):
            return copy  # A tool has no use for an argument that can only be {}.

        pattern_sets = {tuple(dict_at(peer, "patternProperties")) for peer in group.values()} - {()}
        if len(pattern_sets) > 1:  # Together they might overlap, which llguidance refuses.
            return copy
        patterns = {pattern: True for pattern_set in pattern_sets for pattern in pattern_set}
        patterns |= dict_at(copy, "patternProperties")
        unlisted = {name: True for name in names if name not in copy["properties"]}

        # llguidance reads keywords in runs, and these must be in one run.
        closed = {}
        for keyword, value in copy.items():
            if keyword == "properties":
                closed["properties"] = value | unlisted
                closed["additionalProperties"] = False
                if patterns:
                    closed["patternProperties"] = patterns
            elif keyword != "patternProperties":
                closed[keyword] = value
        return closed

    # These copy the schemas of an object's values and of an array's items.

    def _copy_members(self, schema: Schema, copy: Schema, group: Group | None) -> None:
        others = [peer for peer in (group or {}).values() if peer is not schema]

        def copy_member(member: Any, beside: list[Any]) -> Any:
            self._finder.count_steps(len(others))
            if group is None:
                return self._copy(member, peers=None)
            peers = self._finder.possible(peer for peer in beside if peer is not member)
            return self._copy(member, peers)

        if isinstance(schema.get("properties"), dict):
            copy["properties"] = {
                name: copy_member(member, _schemas_of_key([schema, *others], name))
                for name, member in schema["properties"].items()
            }
        if isinstance(schema.get("patternProperties"), dict):
            beside = [*dict_at(schema, "properties").values(), *_schemas_of_any_key(others)]
            copy["patternProperties"] = {
                pattern: copy_member(member, beside)
                for pattern, member in schema["patternProperties"].items()
            }
        if "additionalProperties" in copy:
            beside = _schemas_of_any_key(others)
            copy["additionalProperties"] = copy_member(copy["additionalProperties"], beside)

        for keyword in schema.keys() & _ITEM_KEYWORDS:
            beside = _schemas_of_any_item(others)
            if isinstance(schema[keyword], list):
                copy[keyword] = [copy_member(member, beside) for member in schema[keyword]]
            else:
                copy[keyword] = copy_member(schema[keyword], beside)

    # These copy the further schemas of the value itself.

    def _copy_parts(
        self, schema: Schema, copy: Schema, parts: Parts, peers: Group | None
    ) -> Schema:
        def peers_of(path: str) -> Group | None:
            if peers is None:
                return None
            beside = [member for other in parts if other != path for member in parts[other]]
            return peers | group_of([schema]) | self._finder.possible(beside)

        target = self._finder.references.target(schema)
        if target is not None:
            copy["$ref"] = self._refer_to(target, peers_of("$ref"))
        if isinstance(schema.get("allOf"), list):
            copy["allOf"] = [
                self._copy(member, peers_of(f"allOf[{index}]"))
                for index, member in enumerate(schema["allOf"])
            ]
        if isinstance(schema.get("anyOf"), list):
            branch_peers = peers_of("anyOf")
            copy["anyOf"] = [self._copy(branch, branch_peers) for branch in schema["anyOf"]]
        if isinstance(schema.get("oneOf"), list):
            return self._copy_one_of(schema, copy, peers_of("oneOf"))
        return copy

    def _copy_one_of(self, schema: Schema, copy: Schema, peers: Group | None) -> Schema:
        """Makes an `anyOf` of branches that exclude each other. Others are for llguidance."""
        branches = schema["oneOf"]
        has_members = any_has(self._finder.possible(branches), *_MEMBER_KEYWORDS)
        if peers is not None and has_members and "anyOf" not in schema and not self._lenient:
            one_of = OneOf(self._finder, schema, peers)
            if one_of.is_exclusive():
                copy["oneOf"] = [self._copy(branch, peers) for branch in branches]
                if one_of.names_to_require:
                    copy["required"] = [*list_at(schema, "required"), *one_of.names_to_require]
                return {"anyOf" if key == "oneOf" else key: value for key, value in copy.items()}

        branch_peers = peers if self._lenient else None
        copy["oneOf"] = [self._copy(branch, branch_peers) for branch in branches]
        return copy

    def _refer_to(self, target: Any, peers: Group | None) -> str:
        """Returns a reference to the copy of `target` that suits these peers."""
        key = (id(target), None if peers is None else frozenset(peers))
        if key not in self._definition_names:
            name = f"copy-{len(self._definition_names)}"
            self._definition_names[key] = name
            self._pending.append((name, target, peers))
        return f"#/$defs/{self._definition_names[key]}"


def _replace_unevaluated(copy: Schema, parts: Parts) -> None:
    """Puts `unevaluatedProperties`, which llguidance lacks, in other words where that is exact."""
    if "unevaluatedProperties" not in copy:
        return
    if "additionalProperties" in copy or copy["unevaluatedProperties"] in (True, {}):
        del copy["unevaluatedProperties"]
    elif not parts:
        copy["additionalProperties"] = copy.pop("unevaluatedProperties")


def _schemas_of_key(objects: list[Schema], name: str) -> list[Any]:
    """Returns the schemas that may apply to the value of a key. Any pattern may match it."""
    members = []
    for schema in objects:
        members.append(dict_at(schema, "properties").get(name, _schema_of_other_keys(schema)))
        members += dict_at(schema, "patternProperties").values()
    return members


def _schemas_of_any_key(objects: list[Schema]) -> list[Any]:
    members = []
    for schema in objects:
        members.append(_schema_of_other_keys(schema))
        members += dict_at(schema, "properties").values()
        members += dict_at(schema, "patternProperties").values()
    return members


def _schema_of_other_keys(schema: Schema) -> Any:
    return schema.get("additionalProperties", schema.get("unevaluatedProperties"))


def _schemas_of_any_item(arrays: list[Schema]) -> list[Any]:
    members: list[Any] = []
    for schema in arrays:
        for keyword in _ITEM_KEYWORDS:
            value = schema.get(keyword)
            members += value if isinstance(value, list) else [value]
    return members

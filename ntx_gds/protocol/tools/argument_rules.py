r"""This module writes the grammar of a function's arguments, when they are one JSON object.

llguidance puts an object's keys in the schema's order. A model that starts with a later key would
silently lose the optional ones before it. So a tool that is not strict gets a rule of our own:

    "{" rest_2::0x0 "}"

    rest_2::_: "" %if is_ones([0:1])
        | "\"city\"" /: ?/ json_0 rest_2::set_bit(0) %if eq(_, 0)
        | /, ?/ "\"city\"" /: ?/ json_0 rest_2::set_bit(0) %if and(bit_clear(0), ne(_, 0))
        | ...

That is a parametric rule. Its parameter `_` has a bit for each argument that has come, and the
required ones have the lowest bits. parameter_grammar.py builds on this for the tagged formats.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.protocol.tools.parameters import Parameter, Parameters
from ntx_gds.sampling.grammar import MAX_SCHEMA_BYTES, json_rule, schema_text
from ntx_gds.sampling.schemas.keywords import Schema
from ntx_gds.sampling.schemas.references import resolve_ref

MAX_UNORDERED = 64  # A rule's parameter has this many bits.

# These keywords limit the arguments together.
_WHOLE_OBJECT_KEYWORDS = {
    "$ref",
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "if",
    "enum",
    "const",
    "minProperties",
    "maxProperties",
    "patternProperties",
    "propertyNames",
    "unevaluatedProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
}
# The rules can far outgrow the schema, as each parameter has its own copy of what it refers to.
_MAX_RULE_CHARS = 8 * MAX_SCHEMA_BYTES


class ArgumentRules:
    """Collects the named rules that the arguments of several functions need."""

    def __init__(self) -> None:
        self._name_by_body: dict[str, str] = {}  # Equal rules share one name.
        self._num_chars = 0

    @property
    def rules(self) -> dict[str, str]:
        """Maps the name of each rule so far to its body."""
        return {name: body for body, name in self._name_by_body.items()}

    def add_function(self, schema: Schema, *, lenient: bool) -> str:
        """Returns the Lark expression for one function's arguments, and adds the rules it uses.

        `lenient` passes over keywords that cannot be enforced. Otherwise they raise an NtxError.
        """
        schema_text(schema)  # This call only checks the schema's size and depth.
        parameters = Parameters(schema)
        if not lenient or not _can_reorder(parameters):
            return json_rule(schema, lenient=lenient)

        members = {}
        for key, parameter in parameters.writable.items():
            quoted_key = lark_string(json.dumps(key, ensure_ascii=False))
            value = self._json_value(parameter, parameters.root, lenient=lenient)
            members[key] = f"{quoted_key} /: ?/ {value}"
        in_any_order = self._any_order(members, parameters.required, separator="/, ?/")
        return f'"{{" {in_any_order} "}}"'

    def _any_order(
        self, arguments: Mapping[str, str], required: Collection[str], separator: str = ""
    ) -> str:
        """Returns the expression for arguments in any order, each of which comes at most once."""
        name = f"rest_{len(self._name_by_body)}"
        num_required = len(set(required))
        alternatives = [f'"" %if is_ones([0:{num_required}])' if required else '""']
        for bit, key in enumerate(sorted(arguments, key=lambda key: key not in required)):
            rest = f"{arguments[key]} {name}::set_bit({bit})"
            if separator:
                alternatives.append(f"{rest} %if eq(_, 0)")
                alternatives.append(f"{separator} {rest} %if and(bit_clear({bit}), ne(_, 0))")
            else:
                alternatives.append(f"{rest} %if bit_clear({bit})")
        self._add_rule(f"{name}::_", " | ".join(alternatives))
        return f"{name}::0x0"

    def _json_value(self, parameter: Parameter, root: Schema, *, lenient: bool) -> str:
        schema = _make_self_contained(parameter.schema, root)
        return self._add_rule("json_{}", json_rule(schema, lenient=lenient))

    def _add_rule(self, name_pattern: str, body: str) -> str:
        """Adds a rule, unless an equal one exists. Returns the name by which to refer to it."""
        self._num_chars += len(body)
        if self._num_chars > _MAX_RULE_CHARS:
            raise NtxError(
                "The tools' parameters refer to too much of their schemas. "
                "Make the schemas smaller."
            )
        if body not in self._name_by_body:
            self._name_by_body[body] = name_pattern.format(len(self._name_by_body))
        return self._name_by_body[body].removesuffix("[lazy]")


def allows_unnamed(schema: Schema) -> bool:
    """Tells whether an object may have keys that it does not name. `properties` closes it."""
    return schema.get("additionalProperties", "properties" not in schema) is not False


def whole_object_keywords(parameters: Parameters) -> set[str]:
    """Returns the schema's keywords that a rule for each argument cannot enforce."""
    # The root's own `$ref` does no harm once `Parameters` has followed it.
    keywords = (parameters.root.keys() - {"$ref"}) | parameters.schema.keys()
    return keywords & _WHOLE_OBJECT_KEYWORDS


def lark_string(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return quoted.replace("\x7f", "\\u007f")  # Lark's strings cannot hold DEL unescaped.


def _can_reorder(parameters: Parameters) -> bool:
    if allows_unnamed(parameters.schema) or whole_object_keywords(parameters):
        return False
    return 1 < len(parameters.writable) <= MAX_UNORDERED


def _make_self_contained(schema: Any, root: Schema) -> Schema:
    """Returns a part of `root` as a schema of its own, with copies of all that it refers to."""
    name_by_reference: dict[str, str] = {}
    targets = []

    def copy_with_new_refs(value: Any) -> Any:
        if isinstance(value, list):
            return [copy_with_new_refs(item) for item in value]
        if not isinstance(value, dict):
            return value

        copy = {}
        for key, item in value.items():
            is_data = key in ("enum", "examples") and isinstance(item, list)
            copy[key] = item if is_data else copy_with_new_refs(item)

        target = resolve_ref(root, value.get("$ref"))
        if target is not None:
            reference = value["$ref"]
            if reference not in name_by_reference:
                name_by_reference[reference] = f"part-{len(name_by_reference)}"
                targets.append(target)
            copy["$ref"] = f"#/$defs/{name_by_reference[reference]}"
        return copy

    schema_copy = copy_with_new_refs(schema)
    target_copies = []
    for target in targets:  # The list grows meanwhile, as targets refer to further ones.
        target_copies.append(copy_with_new_refs(target))
    definitions = dict(zip(name_by_reference.values(), target_copies, strict=True))
    return {"allOf": [schema_copy], "$defs": definitions}

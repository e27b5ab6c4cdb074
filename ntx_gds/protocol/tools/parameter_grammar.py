"""The grammar of arguments that stand between tags, in llguidance's Lark."""

import json
from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.protocol.tools.formats import Tags
from ntx_gds.protocol.tools.parameters import Parameter, Parameters, Schema, resolve
from ntx_gds.sampling.grammar import MAX_SCHEMA_BYTES, Grammars, json_rule

_ANY_KEY = "/[A-Za-z0-9_.-]{1,64}/"
_ABOUT_THE_WHOLE = {
    *(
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
    ),
    *("patternProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_MAX_CHARS = 8 * MAX_SCHEMA_BYTES  # each parameter has its own copy of what it refers to


def is_written_plainly(parameter: Parameter, tags: Tags) -> bool:
    """Under a grammar, any other value is written as JSON, even a string."""
    return parameter.plain and not any(tags.after_value.strip() in word for word in parameter.words)


class ParameterRules:
    """Gathers the rules that the arguments of several functions need."""

    def __init__(self, grammars: Grammars, tags: Tags) -> None:
        self._literal, self._tags = grammars.literal, tags
        self._names: dict[str, str] = {}  # by rule
        self._chars = 0

    @property
    def rules(self) -> dict[str, str]:
        return {name: rule for rule, name in self._names.items()}

    def arguments(self, schema: Schema, *, lenient: bool) -> str:
        json_rule(schema)  # for its limits on size and depth
        parameters = Parameters(schema)
        unread = (schema.keys() - {"$ref"}) | parameters.schema.keys()
        if not lenient and (keywords := _ABOUT_THE_WHOLE & unread):
            raise NtxError(
                f"The schema cannot be enforced: this model writes each argument apart, so {min(keywords)} cannot "
                "apply to them together. Move it into a property, or turn strict off."
            )
        if not parameters.named and parameters.other.schema is not False:
            return f"({self._argument(_ANY_KEY, parameters.other, parameters.root, lenient)})*"
        required = set(parameters.required)
        return " ".join(
            f"({self._argument(self._key(key), parameter, parameters.root, lenient)}){'' if key in required else '?'}"
            for key, parameter in parameters.named.items()
            if key in required or parameter.schema is not False
        )

    def _key(self, key: str) -> str:
        if not key or key != key.strip() or self._tags.after_key in key:
            raise NtxError(
                f"This model cannot write the parameter name {key!r:.60} between its tags. Rename it."
            )
        return _quoted(key)

    def _argument(self, key: str, parameter: Parameter, root: Schema, lenient: bool) -> str:
        literal, tags = self._literal, self._tags
        if is_written_plainly(parameter, tags):
            value = self._plain_value(parameter)
        else:
            rule = json_rule(_standing_alone(parameter.schema, root), lenient=lenient)
            value = f"{self._named('json_{}', rule)} {literal(tags.after_value)}"
        return f"{literal(tags.before_key)} {key} {literal(tags.after_key + tags.before_value)} {value}"

    def _plain_value(self, parameter: Parameter) -> str:
        """With its closing tag: the first that leaves it long enough. Spelled out, that must be in the same lexeme."""
        end = self._tags.after_value.strip()
        before, _, after = self._tags.after_value.partition(end)
        words = [*parameter.words, *["null", "None"] * ("null" in parameter.types)]
        forms = [_quoted(word + before) for word in words]
        if parameter.lengths:
            least, most = parameter.lengths
            line_break = f"{json.dumps(before)}?" if before else ""
            forms.append(f"/(?s:.{{{least},{'' if most is None else most}}})/ {line_break}")
        text = self._named("TEXT_{}", " | ".join(forms))
        closed = [self._named("text_{}[lazy]", f"{text} {json.dumps(end)}")]
        if (token := self._literal(end)).startswith("<["):
            closed.append(f"{text} {token}")
        return f"({' | '.join(closed)}) {self._literal(after)}"

    def _named(self, pattern: str, rule: str) -> str:
        self._chars += len(rule)
        if self._chars > _MAX_CHARS:
            raise NtxError(
                "The tools' parameters refer to too much of their schemas. Make the schemas smaller."
            )
        return self._names.setdefault(rule, pattern.format(len(self._names))).removesuffix("[lazy]")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace(
        "\x7f", "\\u007f"
    )  # Lark's strings cannot hold it bare


def _standing_alone(schema: Any, root: Schema) -> Schema:
    """A part of the root, with copies of the parts that it refers to."""
    names: dict[str, str] = {}
    targets = []

    def moved(value: Any) -> Any:
        if not isinstance(value, dict):
            return [moved(item) for item in value] if isinstance(value, list) else value
        copy = {key: item if _is_data(key, item) else moved(item) for key, item in value.items()}
        if (target := resolve(root, reference := value.get("$ref"))) is not None:
            if reference not in names:
                names[str(reference)] = f"part-{len(names)}"
                targets.append(target)
            copy["$ref"] = f"#/$defs/{names[str(reference)]}"
        return copy

    alone = moved(schema)
    parts = [moved(target) for target in targets]  # which grows meanwhile
    return {"allOf": [alone], "$defs": dict(zip(names.values(), parts, strict=True))}


def _is_data(key: str, item: Any) -> bool:
    return key in ("enum", "examples") and isinstance(item, list)

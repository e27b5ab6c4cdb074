"""Reads a tool's schema, for the styles that write a string argument as it is, and any other as JSON."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from ntx_gds.protocol.body import parse_json
from ntx_gds.protocol.errors import RequestError

Schema = dict[str, Any]

_TYPES = {
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_PYTHON = {"True": True, "False": False, "None": None}  # as Qwen's templates write them
_OWN = {"type", "enum", "const"}
_FORWARDS = {"$ref", "anyOf", "oneOf", "allOf"}
_LENGTHS = {"minLength", "maxLength"}
_INTRICATE = {"pattern", "format", "not", "if", *_FORWARDS}
_MAX_PARTS = 1024  # that are followed for one parameter; the rest may be anything


class Parameters:
    def __init__(self, root: Schema) -> None:
        self.root = self.schema = root
        if "properties" not in root and isinstance(target := resolve(root, root.get("$ref")), dict):
            self.schema = target
        properties, required = self.schema.get("properties"), self.schema.get("required")
        self.required = (
            [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
        )
        self.other = Parameter(self.schema.get("additionalProperties", True), root)
        given = properties.items() if isinstance(properties, dict) else ()
        self.named = {key: Parameter(schema, root) for key, schema in given}
        self.named |= {key: self.other for key in self.required if key not in self.named}

    def __getitem__(self, key: str) -> "Parameter":
        return self.named.get(key, self.other)


class Parameter:
    def __init__(self, schema: Any, root: Schema) -> None:
        self.schema, self._root = schema, root

    @cached_property
    def types(self) -> frozenset[str]:
        """Those that a value may have."""
        return frozenset(kind for form, _ in self._forms for kind in _types(form))

    @cached_property
    def words(self) -> list[str]:
        """The strings that the schema lists."""
        forms = (form for form, _ in self._forms if "string" in _types(form))
        return [value for form in forms for value in _listed(form) or () if isinstance(value, str)]

    @cached_property
    def lengths(self) -> tuple[int, int | None] | None:
        """The bounds on a string that is not listed, if there may be one."""
        texts = self._texts
        return (texts[0].get("minLength", 0), texts[0].get("maxLength")) if texts else None

    @cached_property
    def plain(self) -> bool:
        """Whether `words` or `lengths`, and perhaps a null that is long enough, say all that the schema does."""
        simple = all(whole and _is_simple(form) for form, whole in self._forms)
        if not (
            simple and self.types <= {"string", "null"} and len(self._texts) + bool(self.words) == 1
        ):
            return False
        return "null" not in self.types or not self.lengths or self.lengths[0] <= len("null")

    def value(self, text: str) -> Any:
        """A text that is no value of the other types is a string."""
        if text in self.words:
            return text
        try:
            value = _PYTHON[word] if (word := text.strip()) in _PYTHON else parse_json(text)
        except RequestError:
            return text
        kind = _TYPES[type(value)]
        fits = kind in self.types or (kind == "integer" and "number" in self.types)
        return value if "string" not in self.types or (fits and kind != "string") else text

    @property
    def _texts(self) -> list[Schema]:
        return [
            form for form, _ in self._forms if "string" in _types(form) and _listed(form) is None
        ]

    @cached_property
    def _forms(self) -> list[tuple[Schema, bool]]:
        """The alternatives behind references and unions, and whether each holds all that applies to it."""
        forms, todo, seen = [], [(self.schema, True)], set[int]()
        while todo:
            schema, whole = todo.pop()
            if not isinstance(schema, dict) or len(seen) == _MAX_PARTS:
                forms.append((Schema(), False))
            elif id(schema) not in seen:
                seen.add(id(schema))
                inner = [] if schema.keys() & _OWN else list(self._forwarded(schema))
                alone = len(schema.keys() & (_INTRICATE | _LENGTHS)) == 1 and (
                    len(inner) == 1 or "allOf" not in schema
                )
                todo += [(each, whole and alone) for each in reversed(inner)]
                forms += [] if inner else [(schema, whole)]
        return forms

    def _forwarded(self, schema: Schema) -> Iterator[Any]:
        if "$ref" in schema:
            yield resolve(self._root, schema["$ref"])
        for key in ("anyOf", "oneOf", "allOf"):
            yield from members if isinstance(members := schema.get(key), list) else ()


def resolve(root: Schema, reference: object) -> Any:
    """None unless it is a pointer to a part of the root."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    part: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(part, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(part):
            part = part[int(step)]
        else:
            part = (
                part.get(step.replace("~1", "/").replace("~0", "~"))
                if isinstance(part, dict)
                else None
            )
    return part


def _listed(form: Schema) -> list[Any] | None:
    if "const" in form:
        return [form["const"]]
    return form["enum"] if isinstance(form.get("enum"), list) else None


def _types(form: Schema) -> set[str]:
    stated = form.get("type", list(_TYPES.values()))
    kinds = {
        kind for kind in (stated if isinstance(stated, list) else [stated]) if isinstance(kind, str)
    }
    if (listed := _listed(form)) is None:
        return kinds
    return (kinds | {"integer"} if "number" in kinds else kinds) & {
        _TYPES[type(value)] for value in listed
    }


def _is_simple(form: Schema) -> bool:
    bounds = [form[key] for key in _LENGTHS if key in form]
    limits = len(form.keys() & {"enum", "const"}) + bool(bounds)
    return (
        not form.keys() & _INTRICATE
        and limits <= 1
        and all(type(each) is int and each >= 0 for each in bounds)
    )

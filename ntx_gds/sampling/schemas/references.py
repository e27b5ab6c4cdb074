"""This module finds what a `$ref` refers to, within its own schema. Nothing is ever fetched."""

import re
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from ntx_gds.sampling.schemas.keywords import DEFINITIONS, Schema, dict_at, subschemas

_DEFAULT_BASE = "file:///schema"  # Relative ids need a base that `urljoin` can extend.


def resolve_ref(root: Schema, reference: object) -> Any:
    """Follows a JSON pointer such as `#/$defs/size`. Returns None unless it points into `root`."""
    if not isinstance(reference, str):
        return None
    if reference != "#" and not reference.startswith("#/"):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, dict):
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key)
        elif isinstance(target, list) and _is_index(step, len(target)):
            target = target[int(step)]
        else:
            return None
    return target


def _is_index(step: str, length: int) -> bool:
    return re.fullmatch("[0-9]{1,9}", step) is not None and int(step) < length


class References:
    """Resolves the references of one schema, whether by pointer, by `$anchor` or by `$id`."""

    def __init__(self, root: Schema) -> None:
        is_draft_4 = "draft-04" in str(root.get("$schema"))
        self._id_keyword = "id" if is_draft_4 else "$id"
        self._by_address = {(_DEFAULT_BASE, ""): root}  # An address is a base and an anchor.
        self._bases: dict[int, str] = {}  # This maps the `id()` of a schema to its base.
        self._index(root, _DEFAULT_BASE)
        self._root_base = self._bases[id(root)]

    def target(self, schema: Schema) -> Any:
        """Returns what a schema's `$ref` refers to, or None if it has none that resolves."""
        reference = schema.get("$ref")
        if not isinstance(reference, str):
            return None
        base, fragment = _join(self._bases.get(id(schema), self._root_base), reference)
        if not fragment.startswith("/"):
            return self._by_address.get((base, fragment))
        resource = self._by_address.get((base, ""))
        return None if resource is None else resolve_ref(resource, f"#{fragment}")

    def _index(self, schema: Any, base: str) -> None:
        if not isinstance(schema, dict):
            return
        own_id = schema.get(self._id_keyword)
        if isinstance(own_id, str):
            base, fragment = _join(base, own_id)
            self._by_address.setdefault((base, fragment), schema)
        anchor = schema.get("$anchor")
        if isinstance(anchor, str):
            self._by_address.setdefault((base, anchor), schema)
        self._bases[id(schema)] = base

        for _, member in subschemas(schema):
            self._index(member, base)
        for keyword in DEFINITIONS:
            for definition in dict_at(schema, keyword).values():
                self._index(definition, base)


def _join(base: str, reference: str) -> tuple[str, str]:
    """Returns the base and the fragment of the address that a reference stands for."""
    if reference.startswith("#"):  # `urljoin` would lose a base such as a URN.
        return base, reference[1:]
    try:
        address = urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""
    return address.url, address.fragment

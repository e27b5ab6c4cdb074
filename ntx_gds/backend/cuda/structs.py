"""Reads a C struct's declaration, so that Python can fill the struct by the names of its fields.

The declaration in kernels/ is the only one. The layout computed here is also written back into
each kernel's source as static assertions, so a wrong reading of it does not compile.

A struct must be plain data, with one field to a declaration. Each kind of field takes this value:

    int, float, long long, u8...   a number
    a pointer                      a `Tensor`, or None for a null pointer
    a struct                       the bytes that its own layout packed, or None for zeros
    an array                       a flat sequence of its elements; zeros fill the rest, as in C

A field that is named `padding` takes no value, and is zero.
"""

import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ntx_gds.sizes import round_up

# These are the `struct` module's format codes.
_SCALAR_CODES = {"u8": "B", "u16": "H", "u32": "I", "int": "i", "long long": "q", "float": "f"}
_POINTER_CODE = "Q"
_PADDING = "padding"

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_STRUCT = re.compile(r"^struct (\w+) \{(.*?)\};", re.MULTILINE | re.DOTALL)
_FIELD = re.compile(
    r"(?:const )?(?P<type>\w[\w ]*?)(?P<separator> ?\* ?| )(?P<name>\w+)(?P<bounds>(?:\[\w+\])*)"
)


@dataclass(frozen=True)
class Field:
    """A field of a struct. The element of an array is described by `code` or by `nested`."""

    name: str
    offset: int
    nbytes: int  # of the whole field
    alignment: int
    is_array: bool
    code: str  # The format code of a number or pointer. It is empty for a struct.
    nested: "StructLayout | None"


class StructLayout:
    """The fields of a C struct and their offsets.

    `bodies` comes from `struct_bodies`, and must include the nested structs. `constants` has the
    values of the names that array bounds use.
    """

    def __init__(self, name: str, bodies: Mapping[str, str], constants: Mapping[str, int]) -> None:
        self.name = name
        self.fields: list[Field] = []
        end = 0
        for declaration in bodies[name].split(";"):
            if declaration.strip():
                field = _parse_field(declaration, end, bodies, constants)
                self.fields.append(field)
                end = field.offset + field.nbytes
        self.alignment = max(field.alignment for field in self.fields)
        self.nbytes = round_up(end, self.alignment)

        # `pack` runs at every launch, so all that it needs is prepared here.
        filled = [field for field in self.fields if field.name != _PADDING]
        self._format = _format_of(filled, self.nbytes)
        self._names = [field.name for field in filled]
        self._pointer_indices: list[int] = []
        self._compound_fields: list[tuple[int, Field]] = []
        for index, field in enumerate(filled):
            if field.is_array or field.nested:
                self._compound_fields.append((index, field))
            elif field.code == _POINTER_CODE:
                self._pointer_indices.append(index)

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """Returns the struct's bytes. Raises TypeError if a field is missing or unknown."""
        try:
            ordered = [values[name] for name in self._names]
        except KeyError:
            raise self._wrong_fields(values) from None
        if len(ordered) != len(values):
            raise self._wrong_fields(values)

        for index in self._pointer_indices:
            tensor = ordered[index]
            ordered[index] = 0 if tensor is None else tensor.address
        for index, field in self._compound_fields:
            if field.is_array:
                ordered[index] = _pack_array(field, ordered[index])
            elif ordered[index] is None:
                ordered[index] = b""
            elif len(ordered[index]) != field.nbytes:
                raise TypeError(f"The field {field.name} was given another struct than its own.")
        return self._format.pack(*ordered)

    def assertions(self) -> Iterator[str]:
        """Yields C++ lines that compile only if this layout, and each nested one, is right."""
        message = f'"Python misread the layout of {self.name}"'
        yield f"static_assert(sizeof({self.name}) == {self.nbytes}, {message});"
        for field in self.fields:
            offset = f"offsetof({self.name}, {field.name}) == {field.offset}"
            size = f"sizeof({self.name}::{field.name}) == {field.nbytes}"
            yield f"static_assert({offset} && {size}, {message});"
            if field.nested:
                yield from field.nested.assertions()

    def _wrong_fields(self, values: Mapping[str, Any]) -> TypeError:
        missing = [name for name in self._names if name not in values]
        unknown = [name for name in values if name not in self._names]
        return TypeError(f"struct {self.name}: missing fields {missing}, unknown fields {unknown}")


@cache
def struct_bodies(source: str) -> dict[str, str]:
    """Returns the text between the braces of each top-level struct, by name, without comments."""
    return dict(_STRUCT.findall(_COMMENT.sub("", source)))


def _parse_field(
    declaration: str, start: int, bodies: Mapping[str, str], constants: Mapping[str, int]
) -> Field:
    """Reads one declaration, and places the field at the first aligned offset from `start` on."""
    declaration = " ".join(declaration.split())
    match = _FIELD.fullmatch(declaration)
    if not match:
        raise ValueError(f"`{declaration}` does not declare one plain field.")

    nested = None
    code = _POINTER_CODE if "*" in match["separator"] else _SCALAR_CODES.get(match["type"], "")
    if code:
        element_bytes = struct.calcsize(f"<{code}")
        alignment = element_bytes
    elif match["type"] in bodies:
        nested = StructLayout(match["type"], bodies, constants)
        element_bytes = nested.nbytes
        alignment = nested.alignment
    else:
        raise ValueError(f"The type in `{declaration}` is not known.")

    bounds = re.findall(r"\w+", match["bounds"])
    length = math.prod(int(bound) if bound.isdigit() else constants[bound] for bound in bounds)
    return Field(
        name=match["name"],
        offset=round_up(start, alignment),
        nbytes=length * element_bytes,
        alignment=alignment,
        is_array=bool(bounds),
        code=code,
        nested=nested,
    )


def _format_of(fields: Sequence[Field], nbytes: int) -> struct.Struct:
    """Returns a format with one item for each field. Arrays and structs are strings of bytes."""
    items = ["<"]
    end = 0
    for field in fields:
        items.append(f"{field.offset - end}x")
        items.append(f"{field.nbytes}s" if field.is_array or field.nested else field.code)
        end = field.offset + field.nbytes
    items.append(f"{nbytes - end}x")
    return struct.Struct("".join(items))


def _pack_array(field: Field, elements: Sequence[Any]) -> bytes:
    if field.nested:
        packed = b"".join(elements)
        if len(packed) != len(elements) * field.nested.nbytes:
            raise TypeError(f"The field {field.name} was given another struct than its own.")
    else:
        if field.code == _POINTER_CODE:
            elements = [0 if tensor is None else tensor.address for tensor in elements]
        packed = struct.pack(f"<{len(elements)}{field.code}", *elements)
    if len(packed) > field.nbytes:
        raise TypeError(f"The field {field.name} cannot hold {len(elements)} elements.")
    return packed

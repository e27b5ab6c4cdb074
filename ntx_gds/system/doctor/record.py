"""The file that `--save` writes and `--from` reads. A record comes from a stranger, so every value is checked."""

import dataclasses
import json
import types
import typing
from pathlib import Path
from typing import Any

from ntx_gds.errors import NtxError
from ntx_gds.sizes import MIB
from ntx_gds.system.doctor.facts import Facts

FORMAT = "ntx-gds-doctor"
VERSION = 1
_MAX_BYTES = MIB
_MAX_DEPTH = 16
_MAX_ITEMS = 256
_MAX_TEXT = 4096
_MAX_NUMBER = 1 << 63
_EXPECTED = {
    bool: "true or false",
    int: "a whole number below 2^63",
    float: "a finite number",
    str: f"text of at most {_MAX_TEXT} characters",
}


class _Malformed(Exception):
    pass


def save(facts: Facts, path: Path) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION, "facts": dataclasses.asdict(facts)}, indent=1)
    try:
        if _is_model(path):
            raise NtxError(f"--save would overwrite the model {path}. Name a new file, such as record.json.")
        path.write_text(text + "\n")
    except OSError as error:
        raise NtxError(f"cannot write {path}: {error.strerror}. Give --save a file in a writable folder.") from None


def _is_model(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def load(path: Path) -> Facts:
    try:
        with path.open("rb") as file:
            document = _parse(file.read(_MAX_BYTES + 1))
        version = _decode(int, document.get("version"), "version")
        if version > VERSION:
            raise NtxError(f"{path} is a version {version} record; this program reads {VERSION}. Upgrade ntx-gds.")
        if version < 1:
            raise _Malformed(f"there is no version {version}")
        facts: Facts = _decode(Facts, document.get("facts"), "facts")
        return facts
    except OSError as error:
        raise NtxError(f"cannot read {path}: {error.strerror}. Give --from a file written by --save.") from None
    except _Malformed as error:
        raise NtxError(f"{path} is not a doctor record: {error}. Make one with `ntx-gds doctor --save FILE`.") from None


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > _MAX_BYTES:
        raise _Malformed("it is larger than 1 MiB")
    try:
        document = json.loads(data)
        _limit_depth(document, _MAX_DEPTH)
    except RecursionError:
        raise _Malformed(f"it nests more than {_MAX_DEPTH} levels deep") from None
    except ValueError:
        raise _Malformed("it is not valid JSON") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _Malformed(f'it lacks "format": "{FORMAT}"')
    return document


def _limit_depth(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if levels == 0:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _limit_depth(item, levels - 1)


def _decode(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _decode(arguments[0], value, where)
    if kind in _EXPECTED:
        return _scalar(kind, value, where)
    if not isinstance(value, origin or dict) or len(value) > _MAX_ITEMS:
        raise _Malformed(f"{where} must be {'a list' if origin is list else 'an object'} of at most {_MAX_ITEMS} items")
    if origin is list:
        return [_decode(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        return {
            _scalar(str, key, f"a key of {where}"): _decode(arguments[1], item, f"{where}[{key[:40]!r}]")
            for key, item in value.items()
        }
    hints = typing.get_type_hints(kind)
    return kind(**{name: _decode(hints[name], value[name], f"{where}.{name}") for name in hints if name in value})


def _scalar(kind: type, value: Any, where: str) -> Any:
    fits = type(value) is kind or (kind is float and type(value) is int)
    if not fits or not (len(value) <= _MAX_TEXT if kind is str else abs(value) < _MAX_NUMBER):
        raise _Malformed(f"{where} must be {_EXPECTED[kind]}")
    return kind(value)

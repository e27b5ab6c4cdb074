"""Finds the files that make up one model, and checks that they belong together."""

import os
import re
from pathlib import Path

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.header import Header, read_header
from ntx_gds.modelfile.header_reader import damaged

_SHARD_NAME = re.compile(
    r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.I | re.S
)
_SHARED_KEYS = ("split.tensors.count", "general.architecture", "general.name", "general.file_type")
_MAX_LISTED = 12


def read_shards(path: Path) -> list[Header]:
    """The headers of the model at `path`, in order. `path` is a file, any shard, or a folder."""
    given = read_header(_only_model(path) if os.path.isdir(path) else path)
    number, count = _place(given)
    if count == 1:
        return [given]
    paths = _shard_paths(given.path, number, count)
    if missing := [shard.name for shard in paths if not shard.exists()]:
        raise NtxError(
            f"{given.path} is one of {count} shards, and its folder lacks {_listing(missing)}. Download every shard."
        )
    headers = [given if shard == given.path else read_header(shard) for shard in paths]
    _check_set(headers)
    return headers


def _only_model(folder: Path) -> Path:
    models: dict[str, str] = {}
    for name in _gguf_names(folder):
        shard = _SHARD_NAME.fullmatch(name)
        models.setdefault(f"{shard['stem']}/{shard['count']}" if shard else name, name)
    names = list(models.values())
    if not names:
        raise NtxError(
            f"{folder} holds no .gguf model. Give -m a GGUF file or the folder that holds it."
        )
    if len(names) > 1:
        raise NtxError(
            f"{folder} holds {len(names)} models: {_listing(names)}. Give -m one of them."
        )
    return folder / names[0]


def _gguf_names(folder: Path) -> list[str]:
    """Leaves out hidden files and vision projectors."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise NtxError(f"cannot list {folder}: {error.strerror}. Check its permissions.") from None
    return [
        name
        for name in names
        if name.lower().endswith(".gguf") and name[0] != "." and "mmproj" not in name.lower()
    ]


def _listing(names: list[str]) -> str:
    more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


def _place(header: Header) -> tuple[int, int]:
    """The shard's number, from 1 as in file names, and how many there are. A merged file says 0 shards."""
    index, count = header.metadata.get("split.no", 0), header.metadata.get("split.count", 0)
    if type(index) is not int or type(count) is not int or not 0 <= index < max(count, 1):
        raise damaged(header.path, f"split.no is {index!r:.40} and split.count is {count!r:.40}")
    return index + 1, max(count, 1)


def _shard_paths(path: Path, number: int, count: int) -> list[Path]:
    name = _SHARD_NAME.fullmatch(path.name)
    if not name or (int(name["number"]), int(name["count"])) != (number, count):
        raise NtxError(
            f"{path} is shard {number} of {count}, so its name must end in -{number:05}-of-{count:05}.gguf "
            "for the others to be found. Restore the original names."
        )
    return [
        path.with_name(f"{name['stem']}-{n:05}-of-{count:05}{name['suffix']}")
        for n in range(1, count + 1)
    ]


def _check_set(headers: list[Header]) -> None:
    first = headers[0]
    for number, header in enumerate(headers, 1):
        if (place := _place(header)) != (number, len(headers)):
            raise _mismatch(header, f"inside, it is shard {place[0]} of {place[1]}")
        for key in _SHARED_KEYS:
            if (
                key in header.metadata
                and key in first.metadata
                and _shown(header, key) != _shown(first, key)
            ):
                raise _mismatch(
                    header, f"its {key} is {_shown(header, key)}, not {_shown(first, key)}"
                )
    found = sum(len(header.tensors) for header in headers)
    if "split.tensors.count" in first.metadata and (
        expected := _shown(first, "split.tensors.count")
    ) != str(found):
        raise _mismatch(first, f"it expects {expected} tensors, and the shards hold {found}")


def _shown(header: Header, key: str) -> str:
    return repr(header.metadata[key])[:200]


def _mismatch(header: Header, problem: str) -> NtxError:
    return NtxError(
        f"{header.path} does not match the other shards: {problem}. Download all of them from one source."
    )

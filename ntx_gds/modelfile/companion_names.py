"""Recognises a model's separate n-gram table and MTP layer by the names that converters give them.

By default, llama.cpp's puts `ple-` or `mtp-` before the model's name, and `no-ple-` before that of
a model without its table. Its manual puts the same words at the end.
"""

import re
from collections.abc import Sequence

_NO_TABLE = re.compile(r"(?<![a-z0-9])no[-_]ple(?![a-z0-9])", re.IGNORECASE)
_TABLE = re.compile(r"(?<![a-z0-9])ple(?![a-z0-9])", re.IGNORECASE)
_SUFFIX = re.compile(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$", re.IGNORECASE)
_MARKS = re.compile(r"^mtp-|(?<![a-z0-9])(no[-_])?ple(?![a-z0-9])|[-_.]")


def is_table_name(name: str) -> bool:
    return bool(_TABLE.search(name)) and not is_name_without_table(name)


def is_name_without_table(name: str) -> bool:
    return bool(_NO_TABLE.search(name))


def is_mtp_name(name: str) -> bool:
    return name.lower().startswith("mtp-")


def choose_companion(model_name: str, names: Sequence[str]) -> str | None:
    """Returns the only one of the names, or else the only one that is otherwise the model's."""
    if len(names) > 1:
        names = [name for name in names if _bare(name) == _bare(model_name)]
    return names[0] if len(names) == 1 else None


def _bare(name: str) -> str:
    return _MARKS.sub("", _SUFFIX.sub("", name).lower())

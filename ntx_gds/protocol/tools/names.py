"""This module finds the tool that a model means by the name that it wrote."""

import re
from collections.abc import Container

NAME_CHAR = re.compile(r"[\w.:/-]")
MAX_NAME_CHARS = 256

_PREFIX = re.compile(r"(?:functions?|tools?)[.:/]")
# Kimi counts its calls, and gpt-oss lets the next word of its header stick to the name.
_SUFFIX = re.compile(r"(?::\d+|<\|.*|\.?(?:commentary|analysis|json)|[^\w]+)$")


def resolve_name(written: str, offered: Container[str]) -> str:
    """Returns the offered tool whose name differs only by a prefix such as `functions.`, or junk.

    Any other name is returned without its prefixes, so the client can tell the model of its fault.
    """
    stems = [written.strip()[:MAX_NAME_CHARS]]
    while _PREFIX.match(stems[-1]):
        stems.append(_PREFIX.sub("", stems[-1], count=1))
    candidates = [written, *stems]
    candidates += [_SUFFIX.sub("", stem) for stem in stems]
    candidates.append(f"functions.{candidates[-1]}")
    for name in candidates:
        if name in offered:
            return name
    return stems[-1]

"""This module parses untrusted JSON into values that any later step can walk, print and encode."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from ntx_gds.protocol.errors import RequestError
from ntx_gds.yield_points import yield_point

MAX_DEPTH = 100
_SLICE_ITEMS = 4096
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"The JSON nests more than {MAX_DEPTH} levels deep. Flatten it."
_BAD_NUMBER = "The JSON holds NaN, an infinity or a number beyond 1.8e308. Use finite numbers."


def parse_json(data: bytes | str) -> object:
    """Parses and sanitizes JSON text. Raises a RequestError that says what is wrong with it."""
    return sanitize_json(load_json(data))


def load_json(data: bytes | str) -> object:
    """Parses JSON text as `parse_json` does, for a caller that sanitizes the value later."""
    try:
        return json.loads(data)
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        message = f"This is not valid JSON: {cause} at character {error.pos + 1}. Correct it."
        raise RequestError(message) from None
    except UnicodeDecodeError as error:
        message = f"The JSON is not valid text at byte {error.start + 1}. Encode it as UTF-8."
        raise RequestError(message) from None
    except ValueError:  # An integer has more digits than Python converts.
        raise RequestError(_BAD_NUMBER) from None


def sanitize_json(value: object, levels_left: int = MAX_DEPTH) -> Any:
    """Returns a copy of a JSON value in which lone surrogates have become U+FFFD.

    It refuses deep nesting, numbers that are not finite as floats, and types that JSON lacks.
    """
    if value is None:
        return None
    if isinstance(value, str):
        return value if value.isascii() else _replace_surrogates(value)
    if isinstance(value, int | float):
        if abs(value) <= sys.float_info.max:  # This is false for NaN too.
            return value
        raise RequestError(_BAD_NUMBER)

    if levels_left == 0:
        raise RequestError(_TOO_DEEP)
    yield_point()
    if isinstance(value, dict):
        return {
            sanitize_json(str(key)): sanitize_json(item, levels_left - 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return _sanitize_items(value, levels_left - 1)
    raise RequestError(
        f"The request holds a {type(value).__name__}, which JSON does not have. Use plain values."
    )


def _replace_surrogates(text: str) -> str:
    try:
        text.encode()  # This finds a surrogate far more quickly than the regex does.
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def _sanitize_items(items: Sequence[Any], levels_left: int) -> list[Any]:
    """Sanitizes a list a slice at a time, since a prompt can be millions of token ids."""
    sanitized: list[Any] = []
    for start in range(0, len(items), _SLICE_ITEMS):
        yield_point()
        part = items[start : start + _SLICE_ITEMS]
        is_all_integers = set(map(type, part)) == {int}
        if is_all_integers and max(map(abs, part)) <= sys.float_info.max:
            sanitized += part
        else:
            sanitized += [sanitize_json(item, levels_left) for item in part]
    return sanitized

"""This module parses untrusted JSON into values that any later step can walk, print and encode."""

import json
import re
import sys
from typing import Any

from ntx_gds.protocol.errors import RequestError

MAX_DEPTH = 100
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"The JSON nests more than {MAX_DEPTH} levels deep. Flatten it."
_BAD_NUMBER = "The JSON holds NaN, an infinity or a number beyond 1.8e308. Use finite numbers."


def parse_json(data: bytes | str) -> object:
    """Parses and sanitizes JSON text. Raises a RequestError that says what is wrong with it."""
    try:
        return sanitize_json(json.loads(data))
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
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, int | float):
        if abs(value) <= sys.float_info.max:  # This is false for NaN too.
            return value
        raise RequestError(_BAD_NUMBER)

    if levels_left == 0:
        raise RequestError(_TOO_DEEP)
    if isinstance(value, dict):
        return {
            sanitize_json(str(key)): sanitize_json(item, levels_left - 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [sanitize_json(item, levels_left - 1) for item in value]
    raise RequestError(
        f"The request holds a {type(value).__name__}, which JSON does not have. Use plain values."
    )

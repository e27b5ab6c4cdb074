"""Reads JSON from outside into values that any later step can walk, print and encode."""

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
    try:
        return checked(json.loads(data))
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise RequestError(
            f"This is not valid JSON: {cause} at character {error.pos + 1}. Correct it."
        ) from None
    except UnicodeDecodeError as error:
        raise RequestError(
            f"The JSON is not valid text at byte {error.start + 1}. Encode it as UTF-8."
        ) from None
    except ValueError:  # more digits than Python converts
        raise RequestError(_BAD_NUMBER) from None


def checked(value: object, levels: int = MAX_DEPTH) -> Any:
    """A copy in which lone surrogates have become U+FFFD."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        raise RequestError(_BAD_NUMBER)
    if value is None or isinstance(value, int | float):
        return value
    if not levels:
        raise RequestError(_TOO_DEEP)
    if isinstance(value, dict):
        return {checked(str(key)): checked(item, levels - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [checked(item, levels - 1) for item in value]
    raise RequestError(
        f"The request holds a {type(value).__name__}, which JSON does not have. Use plain values."
    )

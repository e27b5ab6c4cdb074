"""This module turns the text of a past call's arguments into the dict that templates want.

The text is whatever a model once wrote, perhaps cut by a limit. Refusing it would leave an agent
stuck, and dropping it would hide from the model what went wrong.
"""

import json
import math
import re
from typing import Any

from pydantic_core import from_json

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.request import Json
from ntx_gds.protocol.validation.body import sanitize_json

RAW_KEY = "arguments"  # What is not an object is kept as the value of this key.

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)  # Its closing quote may be missing.
_CONTROL_ESCAPES = {code: f"\\u{code:04x}" for code in range(0x20)}


def read_arguments(text: str) -> Json:
    """Returns the arguments that a text holds. It never fails, whatever the model once wrote."""
    if not text.strip():
        return {}
    try:
        value = _parse(text)
        if isinstance(value, str) and value.lstrip().startswith("{"):  # It was encoded twice.
            value = _parse(value)
        value = sanitize_json(_spell_non_finite(value))
    except (ValueError, RecursionError, RequestError):
        value = sanitize_json(text)
    if value is None:
        return {}
    return value if isinstance(value, dict) else {RAW_KEY: value}


def _parse(text: str) -> Any:
    """Parses JSON whose strings may hold raw line breaks, and whose end may be missing."""
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError:
        escaped = _STRING.sub(lambda match: match[0].translate(_CONTROL_ESCAPES), text)
    value = from_json(escaped.encode(errors="replace"), allow_partial="trailing-strings")
    # The parser may give up at the first mistake. The text then says more than an empty object.
    if not value and text.strip() != "{":
        raise ValueError("nothing could be parsed")
    return value


def _spell_non_finite(value: Any) -> Any:
    """Turns NaN and the infinities, which JSON lacks, into strings."""
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spell_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value

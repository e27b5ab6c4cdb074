"""This module encodes JSON values, alone or as server-sent events."""

import json
from typing import Any

COMMENT = b": keep-alive\n\n"  # SSE clients ignore a line that starts with a colon.


def encode_json(value: Any) -> bytes:
    """Encodes a value as compact JSON. It is ASCII, since some clients end a line at U+2028."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def encode_event(value: Any) -> bytes:
    """Encodes a value as one event with no name."""
    return b"data: %s\n\n" % encode_json(value)


def encode_named_event(value: dict[str, Any]) -> bytes:
    """Encodes a value as one event, which is named after the value's `type`."""
    return b"event: %s\n%s" % (value["type"].encode(), encode_event(value))

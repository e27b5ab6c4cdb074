"""Reads JSON with comments, as in cufile.json, and turns a switch on without reformatting it."""

import json
import re
from typing import Any

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_STRING_OR_COMMENT = re.compile(rf"(?P<string>{_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_MEMBER_START = re.compile(rf"[\s,]*(?P<key>{_STRING})\s*:\s*")
_TRAILING_INDENT = re.compile(r"\r?\n[ \t]*\Z")


def blank_comments(text: str) -> str:
    """Replaces comments with spaces. The result is plain JSON in which every offset is the same."""

    def blank(match: re.Match[str]) -> str:
        if match["string"]:
            return match["string"]
        return re.sub(r"[^\n]", " ", match.group())

    return _STRING_OR_COMMENT.sub(blank, text)


def switch_on(text: str, dotted_name: str) -> str:
    """Sets a member such as `block.nvme.x` to true, adding it if need be. No other byte changes.

    Raises ValueError unless the text, and every member on the path to the switch, is an object.
    """
    code = blank_comments(text)
    json.loads(code)  # The scan below relies on valid JSON.
    keys = dotted_name.split(".")
    start = len(code) - len(code.lstrip())
    for depth, key in enumerate(keys):
        if code[start] != "{":
            parent = ".".join(keys[:depth]) or "the top level"
            raise ValueError(f"{parent} is not an object")
        span = _value_spans(code, start).get(key)
        if span is None:
            return _insert_switch(text, code, start, keys[depth:])
        start, end = span
    return text[:start] + "true" + text[end:]


def _value_spans(code: str, brace: int) -> dict[str, tuple[int, int]]:
    """Maps each key of the object that opens at offset `brace` to its value's start and end."""
    decoder = json.JSONDecoder()
    spans: dict[str, tuple[int, int]] = {}
    member = _MEMBER_START.match(code, brace + 1)
    while member:
        key = json.loads(member["key"])
        if key in spans:
            raise ValueError(f"{key} appears twice")
        _, value_end = decoder.raw_decode(code, member.end())
        spans[key] = (member.end(), value_end)
        member = _MEMBER_START.match(code, value_end)
    return spans


def _insert_switch(text: str, code: str, brace: int, keys: list[str]) -> str:
    """Adds `true`, nested under `keys`, as the first member of the object that opens at `brace`."""
    value: Any = True
    for key in reversed(keys[1:]):
        value = {key: value}
    member = f"{json.dumps(keys[0])}: {json.dumps(value)}"

    next_member = _MEMBER_START.match(code, brace + 1)
    if next_member:
        member += ","
        indent = _TRAILING_INDENT.search(code[brace : next_member.start("key")])
        if indent:
            member = indent.group() + member
    return text[: brace + 1] + member + text[brace + 1 :]

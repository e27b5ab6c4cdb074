"""JSON with comments, as in cufile.json: reading it, and turning a switch on while keeping every other byte."""

import json
import re
from typing import Any

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_MEMBER = re.compile(rf"[\s,]*({_STRING})\s*:\s*")


def blank_comments(text: str) -> str:
    """Plain JSON, with every offset kept."""
    return _STRING_OR_COMMENT.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)


def switch_on(text: str, dotted: str) -> str:
    """Raises ValueError unless the text, and everything on the way to the switch, is an object."""
    code = blank_comments(text)
    json.loads(code)
    start, keys = len(code) - len(code.lstrip()), dotted.split(".")
    for depth, key in enumerate(keys):
        if code[start] != "{":
            raise ValueError(f"{'.'.join(keys[:depth]) or 'the top level'} is not an object")
        span = _members(code, start).get(key)
        if span is None:
            return _inserted(text, code, start, keys[depth:])
        start, end = span
    return f"{text[:start]}true{text[end:]}"


def _members(code: str, brace: int) -> dict[str, tuple[int, int]]:
    """Where each value of the object lies."""
    spans: dict[str, tuple[int, int]] = {}
    end = brace + 1
    while member := _MEMBER.match(code, end):
        if (key := json.loads(member[1])) in spans:
            raise ValueError(f"{key} appears twice")
        end = json.JSONDecoder().raw_decode(code, member.end())[1]
        spans[key] = member.end(), end
    return spans


def _inserted(text: str, code: str, brace: int, keys: list[str]) -> str:
    value: Any = True
    for key in reversed(keys[1:]):
        value = {key: value}
    first = _MEMBER.match(code, brace + 1)
    indent = re.search(r"\r?\n[ \t]*\Z", code[brace : first.start(1)]) if first else None
    member = f"{indent[0] if indent else ''}{json.dumps(keys[0])}: {json.dumps(value)}{',' if first else ''}"
    return text[: brace + 1] + member + text[brace + 1 :]

"""Unified diffs that `patch` accepts."""

import difflib
import re


def unified(old: str, new: str, old_name: str, new_name: str) -> str:
    lines = difflib.unified_diff(_lines(old), _lines(new), old_name, new_name)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _lines(text: str) -> list[str]:
    # str.splitlines also splits at form feeds, which `patch` does not.
    return re.findall(r"[^\n]*\n|[^\n]+", text)

"""Finds a recipe's place in a C file."""

import re

from ntx_gds.system.patching.recipe import SourcePatch

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def has_fix(patch: SourcePatch, text: str) -> bool:
    return re.search(patch.fixed, _blank_comments(text)) is not None


def patched(patch: SourcePatch, text: str, tag: str) -> str | None:
    """None unless the file defines the function once, and exactly one site matches in it."""
    code = _blank_comments(text)
    definition = rf"^\w[^\n;(]*\b{patch.function}\([^;{{}}]*\)\s*\{{.*?^(?=\}})"
    functions = list(re.finditer(definition, code, re.MULTILINE | re.DOTALL))
    if len(functions) != 1:
        return None
    found = [
        (site, match)
        for site in patch.sites
        for match in re.compile(site.find, re.MULTILINE | re.DOTALL).finditer(code, *functions[0].span())
    ]
    if len(found) != 1:
        return None
    site, match = found[0]
    return f'{text[: match.start("at")]}{site.text}{text[match.end("at") :]}\nMODULE_INFO({tag}, "1");\n'


def _blank_comments(text: str) -> str:
    """Keeps every offset."""
    return _COMMENT.sub(lambda comment: re.sub(r"[^\n]", " ", comment.group()), text)

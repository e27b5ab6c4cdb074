"""This module rewords a message for Python's callers, who have arguments and no flags.

The code below the frontends names a setting by its flag, as in "Raise -c, or use --backend cpu".
For `LLM` that becomes "Raise `context`, or use `backend="cpu"`".
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from ntx_gds.errors import NtxError

# Any other flag is its argument's name, with hyphens.
_IRREGULAR_FLAGS = {"-m": "model", "-c": "context", "-n": "max_tokens", "--mirror": "mirrors"}
# A word after a flag is its value only if it is one of these. Any other goes on with the sentence.
_CHOICES = "auto|cuda|cpu|gds|direct|buffered|f16|q8_0|self|mtp|lookup|none"
_FLAG = re.compile(
    rf"(?<![^\s(])(?P<flag>--?[a-z][a-z-]*)"
    rf"(?: (?P<number>-?[0-9]+(?:\.[0-9]+)?)| (?P<text>{_CHOICES}|[0-9.]+ ?[KMGT]i?B))?"
    r"(?=[.,;:)]*(?:\s|$))"
)
_CODE_SPAN = re.compile("(`[^`]*`)")


class ArgumentNames:
    """Replaces the flags that stand for some arguments by those arguments' names."""

    def __init__(self, names: Collection[str]) -> None:
        self._name_by_flag = {f"--{name.replace('_', '-')}": name for name in names}
        self._name_by_flag |= _IRREGULAR_FLAGS

    def reword(self, message: str) -> str:
        """Rewords a message. A command that it quotes in backticks keeps its flags."""
        pieces = _CODE_SPAN.split(message)
        pieces[::2] = [_FLAG.sub(self._replace, prose) for prose in pieces[::2]]
        return "".join(pieces)

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        """Rewords any NtxError that leaves the block. Its type and traceback stay."""
        try:
            yield
        except NtxError as error:
            error.args = (self.reword(str(error)),)
            raise

    def _replace(self, match: re.Match[str]) -> str:
        name = self._name_by_flag.get(match["flag"])
        if name is None:
            return match[0]
        if match["number"]:
            return f"`{name}={match['number']}`"
        if match["text"]:
            return f'`{name}="{match["text"]}"`'
        return f"`{name}`"

"""This module copies the arguments that Gemma 4 writes as strict JSON, while they arrive.

They are JSON with bare keys, and with raw strings between two delimiters:

    {city:<|"|>Oslo<|"|>,days:[1,2]}        {"city":"Oslo","days":[1,2]}

The model sometimes puts a key or a string in quotes, so JSON's own forms are taken too.
"""

import re

from ntx_gds.protocol.tools.formats import GEMMA_DELIMITER
from ntx_gds.protocol.tools.json_repair import QUOTES, JsonCopier, escape
from ntx_gds.protocol.tools.text_reader import Step, UnfinishedCallError

MAX_BARE_KEY_CHARS = 256
BARE_KEY_CHAR = re.compile(r"""[^:,{}\[\]<"'\n]""")


class GemmaCopier(JsonCopier):
    """Reads a value in Gemma 4's syntax, and gives it to `emit` as pieces of JSON."""

    def copy_value(self, level: int = 1) -> Step[None]:
        if (yield from self._reader.match(GEMMA_DELIMITER)):
            yield from self._copy_delimited()
        else:
            yield from super().copy_value(level)

    def _copy_key(self) -> Step[None]:
        reader = self._reader
        if (yield from reader.peek()) in QUOTES:
            yield from super()._copy_key()
            return
        if (yield from reader.match(GEMMA_DELIMITER)):
            yield from self._copy_delimited()
        else:
            key = yield from reader.read_while(BARE_KEY_CHAR.match, limit=MAX_BARE_KEY_CHARS)
            if not key:
                raise UnfinishedCallError
            self._emit(f'"{escape(key.rstrip())}"')
        if not (yield from reader.match_tag(":")):
            raise UnfinishedCallError
        self._emit(":")
        yield from reader.read_space()

    def _copy_delimited(self) -> Step[None]:
        """Copies a string whose first delimiter has been read. The next one ends it."""
        reader = self._reader
        self._emit('"')
        while not (yield from reader.match(GEMMA_DELIMITER)):
            char = yield from reader.read_char()
            if not char:
                raise UnfinishedCallError
            self._emit(escape(char + reader.read_available(GEMMA_DELIMITER[0])))
        self._emit('"')

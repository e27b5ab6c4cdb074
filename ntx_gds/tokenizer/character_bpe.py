"""BPE on characters with byte fallback, which GGUF calls the tokenizer model `gemma4`."""

import re
import threading
from collections.abc import Iterator

from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.tokenizer.sentencepiece import SentencePiece
from ntx_gds.tokenizer.vocabulary import Vocabulary

_LINE_OR_BREAKS = re.compile(r"[^\n]+|\n+")


class CharacterBPE(SentencePiece):
    """Spells text as SentencePiece does, but takes the order of merges from the file's list.

    No merge joins a line to a line break.
    """

    def __init__(self, file: GGUFFile, vocabulary: Vocabulary) -> None:
        super().__init__(file, vocabulary)
        self._prefix = ""
        self._merges = file.strings("tokenizer.ggml.merges")
        self._ranks: dict[str, int] = {}
        self._ranks_lock = threading.Lock()

    def prepare(self) -> None:
        """Builds the table of merges, of which Gemma 4 has half a million."""
        with self._ranks_lock:
            if not self._ranks:
                ranks = range(len(self._merges))
                # Of two equal merges the first counts, so it is entered last.
                self._ranks = dict(zip(reversed(self._merges), reversed(ranks), strict=True))

    def pre_tokenize(self, text: str) -> Iterator[str]:
        """Yields each run of line breaks, and the words of each line."""
        for match in _LINE_OR_BREAKS.finditer(text):
            yield from super().pre_tokenize(match[0])

    def encode_word(self, word: str) -> list[int]:
        """Returns the token ids of a word. A run of line breaks that is a token stays whole."""
        if word.startswith("\n") and word in self._ids:
            return [self._ids[word]]
        self.prepare()
        return super().encode_word(word)

    def _rank(self, left: str, right: str) -> float | None:
        return self._ranks.get(f"{left} {right}")

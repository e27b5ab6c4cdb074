"""This module picks the logprobs of an answer's text from those of all its tokens."""

from collections import deque

from ntx_gds.protocol.answers.chat_answer import ChatAnswer
from ntx_gds.protocol.openai.logprobs import LogprobsFormatter
from ntx_gds.protocol.request import Json


class TextLogprobs:
    """Matches pieces of text with their tokens, passing over reasoning, tags and calls."""

    def __init__(self, answer: ChatAnswer) -> None:
        self._generation = answer.generation
        self._formatter = LogprobsFormatter(answer.generation, answer.tokenizer)
        self._num_read = 0
        self._output = bytearray()  # These are the bytes of the tokens that follow the reasoning.
        self._text_end = 0  # The latest piece of text ends at this offset in `_output`.
        self._untaken: deque[tuple[int, Json]] = deque()  # Each entry has its token's offset.

    def take(self, text: str) -> list[Json]:
        """Returns the entries of the tokens that spell the next piece of text."""
        self._read_new_tokens()
        encoded = text.encode()
        start = self._output.find(encoded, self._text_end)
        if start < 0:  # The tokens were not valid UTF-8, or a hidden token was among them.
            start = self._text_end
            self._text_end = len(self._output)
        else:
            self._text_end = start + len(encoded)

        entries = []
        while self._untaken and self._untaken[0][0] < self._text_end:
            offset, entry = self._untaken.popleft()
            if offset + len(entry["bytes"]) > start:
                entries.append(entry)
        return entries

    def _read_new_tokens(self) -> None:
        for entry in self._formatter.next_for_chat()["content"]:
            if self._num_read >= self._generation.reasoning_tokens:
                self._untaken.append((len(self._output), entry))
                self._output += bytes(entry["bytes"])
            self._num_read += 1

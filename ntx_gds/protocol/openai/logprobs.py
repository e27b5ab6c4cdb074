"""This module formats a generation's logprobs, in the shape of either route."""

import codecs
from typing import Any

from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.tokenizer.tokenizer import Tokenizer

_MIN_LOGPROB = -9999.0  # JSON has no infinity.


class LogprobsFormatter:
    """Formats the logprobs of one generation. Each call covers the tokens since the last one.

    `text_offset` is the number of characters that come before the generated text.
    """

    def __init__(
        self, generation: GenerationRequest, tokenizer: Tokenizer, text_offset: int = 0
    ) -> None:
        self._generation = generation
        self._tokenizer = tokenizer
        self._num_reported = 0
        self._text_offset = text_offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def next_for_chat(self) -> dict[str, Any]:
        """Returns the `logprobs` object of a chat choice."""
        generation = self._generation
        content = []
        for position in self._take_new_positions():
            entry = self._chat_entry(generation.output_ids[position], generation.logprobs[position])
            entry["top_logprobs"] = [
                self._chat_entry(token, logprob)
                for token, logprob in generation.top_logprobs[position]
            ]
            content.append(entry)
        return {"content": content}

    def next_for_completion(self) -> dict[str, Any]:
        """Returns the `logprobs` object of a completion choice.

        In this shape, the sampled token is always among the `top_logprobs`.
        """
        generation = self._generation
        tokens = []
        token_logprobs = []
        top_logprobs = []
        text_offsets = []
        for position in self._take_new_positions():
            token = generation.output_ids[position]
            token_text = self._token_text(token)
            logprob = max(generation.logprobs[position], _MIN_LOGPROB)
            tokens.append(token_text)
            token_logprobs.append(logprob)

            top = {}
            for top_token, top_logprob in generation.top_logprobs[position]:
                top[self._token_text(top_token)] = max(top_logprob, _MIN_LOGPROB)
            top[token_text] = logprob
            top_logprobs.append(top)

            text_offsets.append(self._text_offset)
            self._text_offset += len(self._decoder.decode(self._tokenizer.piece(token)))
        return {
            "tokens": tokens,
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": text_offsets,
        }

    def _take_new_positions(self) -> range:
        start = self._num_reported
        self._num_reported = len(self._generation.output_ids)
        return range(start, self._num_reported)

    def _chat_entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._token_text(token),
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": list(self._tokenizer.piece(token)),
        }

    def _token_text(self, token: int) -> str:
        """Names a token. Part of a character is escaped, so that two tokens do not share a name."""
        piece = self._tokenizer.piece(token)
        if not piece:  # A control token decodes to nothing, so the vocabulary names it.
            texts = self._tokenizer.vocabulary.texts
            if token < len(texts):
                piece = texts[token].encode(errors="replace")
        return piece.decode(errors="backslashreplace")

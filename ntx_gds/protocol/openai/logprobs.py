"""Log-probabilities, in the shapes of chat and of plain completions."""

import codecs
from typing import Any

from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.tokenizer.tokenizer import Tokenizer

_LEAST = -9999.0  # JSON has no infinity


class Logprobs:
    """Each call reports the tokens since the last one."""

    def __init__(
        self, generation: GenerationRequest, tokenizer: Tokenizer, offset: int = 0
    ) -> None:
        self._generation, self._tokenizer = generation, tokenizer
        self._reported, self._offset = 0, offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def chat(self) -> dict[str, Any]:
        content = [
            self._entry(*drawn) | {"top_logprobs": [self._entry(*each) for each in others]}
            for drawn, others in self._new()
        ]
        return {"content": content}

    def completion(self) -> dict[str, Any]:
        """Here the drawn token is always among the alternatives."""
        new = self._new()
        return {
            "tokens": [self._name(token) for (token, _), _ in new],
            "token_logprobs": [max(logprob, _LEAST) for (_, logprob), _ in new],
            "top_logprobs": [
                {self._name(t): max(p, _LEAST) for t, p in [*others, drawn]}
                for drawn, others in new
            ],
            "text_offset": [self._advance(token) for (token, _), _ in new],
        }

    def _new(self) -> list[tuple[tuple[int, float], list[tuple[int, float]]]]:
        generation = self._generation
        places, self._reported = (
            range(self._reported, len(generation.output_ids)),
            len(generation.output_ids),
        )
        return [
            ((generation.output_ids[at], generation.logprobs[at]), generation.top_logprobs[at])
            for at in places
        ]

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._name(token),
            "logprob": max(logprob, _LEAST),
            "bytes": list(self._tokenizer.piece(token)),
        }

    def _name(self, token: int) -> str:
        """Part of a character is spelled in escapes, so that two tokens do not share a name."""
        texts = self._tokenizer.vocabulary.texts
        piece = self._tokenizer.piece(token) or (
            texts[token].encode(errors="replace") if token < len(texts) else b""
        )
        return piece.decode(errors="backslashreplace")

    def _advance(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(self._tokenizer.piece(token)))
        return start

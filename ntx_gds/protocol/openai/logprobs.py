"""This module formats a generation's logprobs, in the shape of each route."""

import codecs
from collections.abc import Iterable, Sequence
from functools import cache, partial

from ntx_gds.protocol.formatting.token_text import spell
from ntx_gds.protocol.request import Json
from ntx_gds.sampling.prompt_scores import ScoredToken
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.tokenizer.tokenizer import Tokenizer

_MIN_LOGPROB = -9999.0  # JSON has no infinity.


class LogprobsFormatter:
    """Formats the logprobs of one generation. Each call covers the tokens since the last one.

    `text_offset` is the number of characters that come before the generated text. With
    `lists_end_of_turn`, the token that ends the turn is listed too, though it has no text.
    """

    def __init__(
        self,
        generation: GenerationRequest,
        tokenizer: Tokenizer,
        text_offset: int = 0,
        *,
        lists_end_of_turn: bool = False,
    ) -> None:
        self._generation = generation
        self._tokenizer = tokenizer
        self._lists_end_of_turn = lists_end_of_turn
        self._num_reported = 0
        self._text_offset = text_offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._token_text = cache(partial(_token_text, tokenizer))

    def take_new_tokens(self) -> list[ScoredToken]:
        """Returns the answer's tokens that no call has covered yet."""
        generation = self._generation
        new = slice(self._num_reported, None)
        columns = (
            generation.output_ids[new],
            generation.logprobs[new],
            generation.top_logprobs[new],
        )
        new_tokens = list(map(ScoredToken, *columns))
        self._num_reported += len(new_tokens)
        if self._lists_end_of_turn and generation.end_of_turn:
            self._lists_end_of_turn = False
            new_tokens.append(generation.end_of_turn)
        return new_tokens

    def next_for_chat(self) -> Json:
        """Returns the `logprobs` object of a chat choice."""
        return {"content": self.as_entries(self.take_new_tokens(), with_ids=False)}

    def as_entries(self, tokens: Iterable[ScoredToken], *, with_ids: bool) -> list[Json]:
        """Returns an object for each token, as a chat has. llama-server's also have the id."""
        entries = []
        for token, logprob, likeliest in tokens:
            entry = self._entry(token, logprob, with_ids)
            entry["top_logprobs"] = [self._entry(*other, with_ids) for other in likeliest]
            entries.append(entry)
        return entries

    def answer_columns(self, tokens: Sequence[ScoredToken]) -> Json:
        """Returns the `logprobs` object of a completion choice, for the answer's next tokens."""
        text_offsets = []
        for scored in tokens:
            text_offsets.append(self._text_offset)
            self._text_offset += len(self._decoder.decode(self._tokenizer.piece(scored.token)))
        return self._columns(tokens) | {"text_offset": text_offsets}

    def prompt_columns(self, text_offsets: list[int]) -> Json:
        """Returns that object for a prompt that has been scored. Its first token has nulls."""
        scores = self._generation.prompt_scores
        assert scores
        columns = self._columns(scores.scored_tokens())
        columns["tokens"].insert(0, self._token_text(self._generation.token_ids[0]))
        columns["token_logprobs"].insert(0, None)
        columns["top_logprobs"].insert(0, None)
        return columns | {"text_offset": text_offsets}

    def _columns(self, tokens: Iterable[ScoredToken]) -> Json:
        """In this shape, a token is always among its own `top_logprobs`."""
        texts = []
        logprobs = []
        top_logprobs = []
        for token, logprob, likeliest in tokens:
            texts.append(self._token_text(token))
            logprobs.append(max(logprob, _MIN_LOGPROB))
            top: dict[str, float] = {}
            for other, other_logprob in (*likeliest, (token, logprob)):
                text = self._token_text(other)
                # Of two tokens with one text the likelier stays, so the largest value is not lost.
                top[text] = max(other_logprob, top.get(text, _MIN_LOGPROB))
            top_logprobs.append(top)
        return {"tokens": texts, "token_logprobs": logprobs, "top_logprobs": top_logprobs}

    def _entry(self, token: int, logprob: float, with_id: bool) -> Json:
        entry: Json = {"id": token} if with_id else {}
        return entry | {
            "token": self._token_text(token),
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": list(self._tokenizer.piece(token)),
        }


def _token_text(tokenizer: Tokenizer, token: int) -> str:
    """Names a token. Part of a character is escaped, so that two tokens do not share a name."""
    return spell(tokenizer, token).decode(errors="backslashreplace")

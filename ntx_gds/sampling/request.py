"""A generation request holds one prompt, and its answer as that grows."""

from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.sampling.clock import RequestClock
from ntx_gds.sampling.prompt_scores import PromptScores, ScoredToken
from ntx_gds.sampling.sampler import (
    SampledToken,
    Sampler,
    SamplerConfig,
    check_finite,
    sample_indices,
    top_k_indices,
)
from ntx_gds.tokenizer.context_limit import ContextLimit
from ntx_gds.tokenizer.detokenizer import Detokenizer, TextStreamFactory
from ntx_gds.tokenizer.tokenizer import Tokenizer

Limit = Literal["max_tokens", "context", "stop_string"]

_NO_TOKEN = -1


def check_not_empty(prompt: Sequence[int]) -> None:
    if not prompt:
        raise NtxError("The prompt is empty. Give some text with -p, -f or on stdin.")


class Constraint(Protocol):
    """Limits which tokens may come next. An `NtxError` from it fails only its own request.

    It sees only the tokens that were really sampled, so draft trees need no rollback.
    """

    # If this is false, the whole answer is a structure, which any stop string cuts short.
    allows_free_text: bool

    def allowed(self) -> Array:
        """Returns a bool for each token id. The ids past the end of the array are not allowed.

        The stop tokens are allowed wherever the text may end.
        """

    def push(self, token: int) -> None:
        """Advances past a token that was sampled."""


class GenerationRequest:
    """Samples one answer. Its attributes fill as the engine loop runs it.

    An end-of-turn token ends the answer, and is not part of it.

    Once the request has finished, `cut_short_by` names what ended the answer before it was whole,
    and is None for a whole answer. A stop string cuts only a structure short, such as JSON.

    With `score_prompt`, `prompt_scores` is complete before the first token is sampled. With that or
    with `always_prefill`, the prompt is computed and cached even if `max_tokens` is 0.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        tokenizer: Tokenizer,
        sampling: SamplerConfig,
        context: int,
        max_tokens: int | None = None,
        stops: Sequence[str] = (),
        *,
        top_logprobs: int = 0,
        score_prompt: bool = False,
        always_prefill: bool = False,
        constraint: Constraint | None = None,
        stream: TextStreamFactory = Detokenizer,
    ) -> None:
        check_not_empty(prompt)
        ContextLimit(context).check(len(prompt))
        self.token_ids = list(prompt)  # The answer's tokens are added to these.
        self.prompt_tokens = len(prompt)
        self.cached_tokens = 0  # The prefix cache had so many of the prompt's tokens.
        self.sequence = CachedSequence()
        self.clock = RequestClock()
        self.sampler = Sampler(sampling, tokenizer)
        self.stop_ids = tokenizer.stop_ids
        self.remaining_tokens = context - len(prompt)
        self.cut_short_by: Limit | None = "context"
        if max_tokens is not None and max_tokens < self.remaining_tokens:
            self.remaining_tokens = max_tokens
            self.cut_short_by = "max_tokens"

        self.prompt_scores = PromptScores(prompt, top_logprobs) if score_prompt else None
        self._only_prefills = max_tokens == 0 and (score_prompt or always_prefill)
        if self._only_prefills:
            self.remaining_tokens = 1  # It ends where it would sample this token.

        # These three have an item for each token of the answer.
        self.output_ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[list[tuple[int, float]]] = []
        self.end_of_turn: ScoredToken | None = None  # This token ended the answer, if one did.

        self.error: NtxError | None = None  # This is set if the request failed on its own.
        self._num_top_logprobs = top_logprobs
        self._constraint = constraint
        self._text_stream = stream(tokenizer, stops)
        self._unread_text = ""

    @property
    def finished(self) -> bool:
        return self.remaining_tokens == 0

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        """Gives OpenAI's word for how the answer ended. Whatever was cut short has `length`."""
        return "length" if self.cut_short_by else "stop"

    @property
    def is_structured(self) -> bool:
        """Tells whether the answer must be JSON or tool calls, and cannot be free text."""
        return self._constraint is not None and not self._constraint.allows_free_text

    @property
    def stop_string(self) -> str | None:
        """Gives the stop string that has ended the answer, if one has."""
        return self._text_stream.stop_string

    def abort(self) -> None:
        """Finishes the request with the tokens that it has."""
        self.remaining_tokens = 0

    def num_logits_needed(self, vocab_size: int) -> int:
        """Returns how many of the top logits `sample` needs."""
        if self._constraint:
            return vocab_size
        num_logits = self.sampler.num_logits_needed(vocab_size, self.token_ids)
        return min(max(num_logits, self._num_top_logprobs), vocab_size)

    def sample(self, top_logits: TopLogits, index: int | None = None) -> int:
        """Samples the next token, adds it to the answer and returns it.

        If that fails, it finishes the request with an error, and returns -1. `index` is the choice
        that `sample_indices` has already made, if it has made one.
        """
        try:
            if self.prompt_scores and not self.output_ids:
                self.prompt_scores.check_finite()
            if self._only_prefills:
                self.clock.count_token()  # This ends the prefill's time.
                self.abort()
                return _NO_TOKEN
            token, logprob = self._choose_token(top_logits, index)
            is_stop_token = token in self.stop_ids
            is_last_token = self.remaining_tokens == 1
            is_whole = is_stop_token or (is_last_token and self._allows_only_stop_tokens())
        except NtxError as error:
            self.error = error
            self.abort()
            return _NO_TOKEN

        self.remaining_tokens -= 1
        self.clock.count_token()
        likeliest = []
        if self._num_top_logprobs:
            likeliest = _top_logprobs(top_logits, self._num_top_logprobs)
        if is_stop_token:
            self.end_of_turn = ScoredToken(token, logprob, likeliest)
        else:
            self.token_ids.append(token)
            self.output_ids.append(token)
            self.logprobs.append(logprob)
            self.top_logprobs.append(likeliest)
            self._unread_text += self._text_stream.push(token)

        if self.stop_string:
            self.cut_short_by = "stop_string" if self.is_structured else None
            self.remaining_tokens = 0
        elif is_whole:
            self.cut_short_by = None
            self.remaining_tokens = 0
        if self.finished:
            self._unread_text += self._text_stream.finish()
        return token

    def read_text(self) -> str:
        """Returns the text that has become final since the last call."""
        text = self._unread_text
        self._unread_text = ""
        return text

    def _allows_only_stop_tokens(self) -> bool:
        """Tells whether the answer can only end here. A number that could go on is not whole."""
        if not self._constraint:
            return False
        allowed_ids = np.flatnonzero(self._constraint.allowed())
        return bool(np.isin(allowed_ids, list(self.stop_ids)).all())

    def _choose_token(self, top_logits: TopLogits, index: int | None) -> SampledToken:
        if not self._constraint:
            return self.sampler.sample(top_logits, self.token_ids, index)
        # `index` was chosen without the constraint, so it is of no use here.
        allowed = self._constraint.allowed()
        allowed_logits = _keep_allowed(top_logits, allowed, self.sampler.suppressed_ids)
        token, logprob = self.sampler.sample(allowed_logits, self.token_ids)
        if token not in self.stop_ids:
            self._constraint.push(token)
        return token, logprob


def sample_batch(
    requests: Sequence[GenerationRequest], top_logits: Sequence[TopLogits]
) -> list[int]:
    """Samples a token for each request. The result is that of `sample` on each, but sooner."""
    inputs = [
        (request.sampler, logits, request.token_ids)
        for request, logits in zip(requests, top_logits, strict=True)
    ]
    indices = sample_indices(inputs)
    return [
        request.sample(logits, index)
        for request, logits, index in zip(requests, top_logits, indices, strict=True)
    ]


def _keep_allowed(top_logits: TopLogits, allowed: Array, suppressed_ids: Array) -> TopLogits:
    """Drops the tokens that are suppressed or not allowed. Log-probabilities stay the row's."""
    tokens, logits, logsumexp = top_logits
    check_finite(logsumexp)
    # An id past the end of `allowed` is clipped to the False that is appended here.
    is_allowed = np.append(allowed, False).take(tokens, mode="clip")
    if len(suppressed_ids):
        is_allowed &= ~np.isin(tokens, suppressed_ids)
    if not is_allowed.any():
        raise NtxError(
            "No token of this model can continue the answer within the schema. Loosen the schema."
        )
    return TopLogits(tokens[is_allowed], logits[is_allowed], logsumexp)


def _top_logprobs(top_logits: TopLogits, count: int) -> list[tuple[int, float]]:
    """Returns the `count` likeliest tokens, each with the model's own log-probability."""
    tokens, logits, logsumexp = top_logits
    likeliest = []
    for index in top_k_indices(tokens, logits, count):
        logprob = min(float(logits[index]) - logsumexp, 0.0)
        likeliest.append((int(tokens[index]), logprob))
    return likeliest

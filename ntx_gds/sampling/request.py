"""A generation request holds one prompt, and its answer as that grows."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.chat.reasoning import ReasoningBudget
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.sampling.clock import RequestClock
from ntx_gds.sampling.filters import top_k_indices
from ntx_gds.sampling.prompt_scores import PromptScores, ScoredToken
from ntx_gds.sampling.sampler import SampledToken, Sampler, check_finite, sample_indices
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.sampling.token_mask import Constraint, TokenMask, keep_allowed
from ntx_gds.tokenizer.context_limit import ContextLimit
from ntx_gds.tokenizer.detokenizer import Detokenizer, TextStreamFactory
from ntx_gds.tokenizer.tokenizer import Tokenizer

Limit = Literal["max_tokens", "context", "stop_string"]

_NO_TOKEN = -1
# Under a grammar, so many more top logits are fetched, to make up for those that it forbids.
_GRAMMAR_MARGIN = 128


def check_not_empty(prompt: Sequence[int]) -> None:
    if not prompt:
        raise NtxError("The prompt is empty. Give some text with -p, -f or on stdin.")


class GenerationRequest:
    """Samples one answer. Its attributes fill as the engine loop runs it.

    An end-of-turn token ends the answer, and is not part of it.

    Once the request has finished, `cut_short_by` names what ended the answer before it was whole,
    and is None for a whole answer. A stop string cuts only a structure short, such as JSON.

    With `score_prompt`, `prompt_scores` is complete before the first token is sampled. With that or
    with `always_prefill`, the prompt is computed and cached even if `max_tokens` is 0.

    With `ignore_eos`, no end-of-turn token is sampled, unless there is a constraint to end it.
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
        ignore_eos: bool = False,
        constraint: Constraint | None = None,
        reasoning_budget: ReasoningBudget | None = None,
        stream: TextStreamFactory = Detokenizer,
    ) -> None:
        check_not_empty(prompt)
        ContextLimit(context).check(len(prompt))
        self.token_ids = list(prompt)  # The answer's tokens are added to these.
        self.prompt_tokens = len(prompt)
        self.cached_tokens = 0  # The prefix cache had so many of the prompt's tokens.
        self.sequence = CachedSequence(token_ids=self.token_ids)
        self.clock = RequestClock()
        self.sampler = Sampler(sampling, tokenizer)
        self.stop_ids = tokenizer.stop_ids
        if ignore_eos and not constraint:
            self.sampler.suppressed_ids = np.union1d(self.sampler.suppressed_ids, [*self.stop_ids])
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
        self.reasoning_tokens = 0  # So many of the answer's tokens are reasoning, or its tags.

        self.error: NtxError | None = None  # This is set if the request failed on its own.
        self._num_top_logprobs = top_logprobs
        self._constraint = constraint
        self._text_stream = stream(tokenizer, stops)
        self._unread_text = ""
        self._mask = TokenMask(constraint, reasoning_budget)
        if self._text_stream.is_reasoning:
            self._mask.limit_reasoning(0)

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

    @property
    def was_reasoning_cut(self) -> bool:
        """Tells whether the budget closed the reasoning, rather than the model itself."""
        return self._mask.has_cut_reasoning

    def abort(self) -> None:
        """Finishes the request with the tokens that it has."""
        self.remaining_tokens = 0

    def num_logits_needed(self, vocab_size: int) -> int:
        """Returns how many of the top logits `sample` needs, unless `needs_whole_row` is true."""
        num_logits = self.sampler.num_logits_needed(vocab_size, self.token_ids)
        if self._constraint:
            num_logits += _GRAMMAR_MARGIN
        return min(max(num_logits, self._num_top_logprobs), vocab_size)

    def needs_whole_row(self, top_logits: TopLogits, vocab_size: int) -> bool:
        """Tells whether the mask leaves too few of these logits to sample as the whole row would.

        In reasoning, in free text and inside a string, a grammar allows nearly every token.
        """
        if len(top_logits.token_ids) == vocab_size:
            return False
        try:
            allowed = self._mask.allowed()
        except NtxError as error:
            self._fail(error)
            return False
        if allowed is None:
            return False
        num_needed = self.sampler.num_logits_needed(vocab_size, self.token_ids)
        kept = keep_allowed(top_logits, allowed, self.sampler.suppressed_ids)
        return len(kept.token_ids) < min(num_needed, int(np.count_nonzero(allowed)))

    def sample(self, top_logits: TopLogits, index: int | None = None) -> int:
        """Samples the next token, adds it to the answer and returns it.

        If that fails, it finishes the request with an error, and returns -1. `index` is the choice
        that `sample_indices` has already made, if it has made one.
        """
        if self.error:
            return _NO_TOKEN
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
            self._fail(error)
            return _NO_TOKEN

        self.remaining_tokens -= 1
        self.clock.count_token()
        likeliest = []
        if self._num_top_logprobs:
            likeliest = _top_logprobs(top_logits, self._num_top_logprobs)
        if is_stop_token:
            self.end_of_turn = ScoredToken(token, logprob, likeliest)
        else:
            self.logprobs.append(logprob)
            self.top_logprobs.append(likeliest)
            self._add_token(token)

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

    def _fail(self, error: NtxError) -> None:
        self.error = error
        self.abort()

    def _add_token(self, token: int) -> None:
        self.token_ids.append(token)
        self.output_ids.append(token)
        was_reasoning = self._text_stream.is_reasoning
        self._unread_text += self._text_stream.push(token)
        if was_reasoning or self._text_stream.is_reasoning:
            self.reasoning_tokens += 1
        if self._text_stream.is_reasoning and self._text_stream.is_at_character_end:
            self._mask.limit_reasoning(self.reasoning_tokens)

    def _allows_only_stop_tokens(self) -> bool:
        """Tells whether the answer can only end here. A number that could go on is not whole."""
        allowed = self._mask.allowed()
        if allowed is None:
            return False
        return bool(np.isin(np.flatnonzero(allowed), list(self.stop_ids)).all())

    def _choose_token(self, top_logits: TopLogits, index: int | None) -> SampledToken:
        allowed = self._mask.allowed()
        if allowed is None:
            return self.sampler.sample(top_logits, self.token_ids, index)
        # `index` was chosen without the mask, so it is of no use here.
        check_finite(top_logits.logsumexp)
        allowed_logits = keep_allowed(top_logits, allowed, self.sampler.suppressed_ids)
        if not len(allowed_logits.token_ids):
            raise NtxError(
                "No token of this model can continue the answer within its schema or grammar. "
                "Loosen that."
            )
        token, logprob = self.sampler.sample(allowed_logits, self.token_ids)
        if token not in self.stop_ids:
            self._mask.push(token)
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


def _top_logprobs(top_logits: TopLogits, count: int) -> list[tuple[int, float]]:
    """Returns the `count` likeliest tokens, each with the model's own log-probability."""
    tokens, logits, logsumexp = top_logits
    likeliest = []
    for index in top_k_indices(tokens, logits, count):
        logprob = min(float(logits[index]) - logsumexp, 0.0)
        likeliest.append((int(tokens[index]), logprob))
    return likeliest

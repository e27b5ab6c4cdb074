"""One prompt's answer."""

from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.sampling.sampler import Sampler, SamplerConfig, check_finite, find_together, largest
from ntx_gds.tokenizer.detokenizer import Detokenizer, TextStreamFactory
from ntx_gds.tokenizer.tokenizer import Tokenizer


def check_prompt(prompt: Sequence[int], context: int) -> None:
    if not prompt:
        raise NtxError("The prompt is empty. Give some text with -p, -f or on stdin.")
    if len(prompt) >= context:
        raise NtxError(
            f"The prompt has {len(prompt)} tokens, which leaves no room for an answer in a context of {context}. "
            f"Raise -c above {len(prompt)}, or shorten the prompt."
        )


class Constraint(Protocol):
    """Sees only the tokens that were really drawn, so trees need nothing more. An NtxError fails its generation."""

    def allowed(self) -> Array:
        """A bool for each token id, with the stop tokens true where the text may end. Ids past its end are not."""

    def push(self, token: int) -> None: ...


class GenerationRequest:
    """The attributes fill as a scheduler runs it. An end-of-turn token ends the answer and is not part of it."""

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
        constraint: Constraint | None = None,
        stream: TextStreamFactory = Detokenizer,
    ) -> None:
        check_prompt(prompt, context)
        self.token_ids, self.sequence, self.sampler = (
            list(prompt),
            CachedSequence(),
            Sampler(sampling),
        )
        self.remaining_tokens = min(
            context - len(prompt), context if max_tokens is None else max_tokens
        )  # 0 once it has ended
        self.output_ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[
            list[tuple[int, float]]
        ] = []  # by token, the likeliest `top_logprobs`
        self.prompt_tokens, self.cached_tokens = len(prompt), 0
        self.error: NtxError | None = None  # this one alone failed
        self._top_logprobs, self._constraint = top_logprobs, constraint
        self.finish_reason: Literal["stop", "length"] = "length"
        self.stop_ids, self._text, self._unread = tokenizer.stop_ids, stream(tokenizer, stops), ""

    @property
    def finished(self) -> bool:
        return self.remaining_tokens == 0

    def abort(self) -> None:
        """Finishes the request with the tokens that it has."""
        self.remaining_tokens = 0

    def num_logits_needed(self, vocabulary: int) -> int:
        """How many of the largest logits `draw` needs."""
        if self._constraint:
            return vocabulary
        return min(max(self.sampler.wanted(vocabulary), self._top_logprobs), vocabulary)

    def sample(self, candidates: TopLogits, at: int | None = None) -> int:
        """Samples the next token, and adds it. If that fails, the generation ends with an error, and gives -1."""
        try:
            token, logprob = self._choose(candidates, at)
        except NtxError as error:
            self.error, self.remaining_tokens = error, 0
            return -1
        self.remaining_tokens -= 1
        if token not in self.stop_ids:
            self.token_ids.append(token)
            self.output_ids.append(token)
            self.logprobs.append(logprob)
            self.top_logprobs.append(
                _likeliest(candidates, self._top_logprobs) if self._top_logprobs else []
            )
            self._unread += self._text.push(token)
        if token in self.stop_ids or self._text.stopped:
            self.finish_reason, self.remaining_tokens = "stop", 0
        if not self.remaining_tokens:
            self._unread += self._text.finish()
        return token

    def read(self) -> str:
        """The text that has become final since the last call."""
        text, self._unread = self._unread, ""
        return text

    def _choose(self, candidates: TopLogits, at: int | None) -> tuple[int, float]:
        if not self._constraint:
            return self.sampler.choose(candidates, self.token_ids, at)
        token, logprob = self.sampler.choose(
            _among(candidates, self._constraint.allowed()), self.token_ids
        )
        if token not in self.stop_ids:
            self._constraint.push(token)
        return token, logprob


def sample_batch(
    requests: Sequence[GenerationRequest], shortlists: Sequence[TopLogits]
) -> list[int]:
    """What `draw` gives for each, sooner."""
    pairs = list(zip(requests, shortlists, strict=True))
    places = find_together(
        [(each.sampler, candidates, each.token_ids) for each, candidates in pairs]
    )
    return [
        each.sample(candidates, at) for (each, candidates), at in zip(pairs, places, strict=True)
    ]


def _among(candidates: TopLogits, allowed: Array) -> TopLogits:
    tokens, logits, logsumexp = candidates
    check_finite(logsumexp)
    kept = np.append(allowed, False).take(tokens, mode="clip")
    if not kept.any():
        raise NtxError(
            "No token of this model can continue the answer within the schema. Loosen the schema."
        )
    return TopLogits(tokens[kept], logits[kept], logsumexp)


def _likeliest(candidates: TopLogits, count: int) -> list[tuple[int, float]]:
    tokens, logits, logsumexp = candidates
    return [
        (int(tokens[at]), min(float(logits[at]) - logsumexp, 0.0))
        for at in largest(tokens, logits, count)
    ]

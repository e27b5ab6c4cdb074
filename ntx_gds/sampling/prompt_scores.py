"""A prompt's scores are the log-probabilities of its tokens, each given the ones before it."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.sampling.filters import top_k_indices
from ntx_gds.sampling.sampler import check_finite


class ScoredToken(NamedTuple):
    """Holds a token with its log-probability, and the likeliest tokens in its place with theirs."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


class PromptScores:
    """Fills from the first row on, as passes compute the prompt.

    Row i of each array is the prediction that follows token i, so it scores token i + 1. The first
    token has no score.

    Attributes:
        num_rows: So many rows are filled.
        logprobs: [row], the log-probability of the prompt's next token.
        top_ids: [row, num_top], the likeliest tokens, in descending order.
        top_logprobs: [row, num_top], their log-probabilities.
        lender: An earlier prompt that starts with the same tokens, whose rows this one may copy.
        num_shared_rows: So many leading rows are equal in the two.
        is_abandoned: The request has left the engine, so no more rows will be filled.
    """

    def __init__(self, prompt: Sequence[int], num_top: int) -> None:
        self.token_ids = np.array(prompt, np.int32)
        self.num_top = num_top
        self.total_rows = len(prompt) - 1
        self.num_rows = 0
        self.logprobs = np.zeros(self.total_rows, np.float32)
        self.top_ids = np.zeros((self.total_rows, num_top), np.int32)
        self.top_logprobs = np.zeros((self.total_rows, num_top), np.float32)
        self.lender: PromptScores | None = None
        self.num_shared_rows = 0
        self.is_abandoned = False

    @property
    def is_complete(self) -> bool:
        return self.num_rows == self.total_rows

    @property
    def nbytes(self) -> int:
        arrays = (self.token_ids, self.logprobs, self.top_ids, self.top_logprobs)
        return sum(array.nbytes for array in arrays)

    def add_row(self, top_logits: TopLogits, next_logit: float) -> None:
        """Fills the next row from its top logits, and the logit of the prompt's next token."""
        row = self.num_rows
        self.num_rows += 1
        tokens, logits, logsumexp = top_logits
        if not math.isfinite(logsumexp):
            self.logprobs[row] = math.nan  # This fails every request that has or copies the row.
            return
        # Clients find the greedy tokens by comparing the two kinds, so both round in the same way.
        self.logprobs[row] = min(next_logit - logsumexp, 0.0)
        if self.num_top:
            likeliest = top_k_indices(tokens, logits, self.num_top)
            self.top_ids[row] = tokens[likeliest]
            top_logprobs = logits[likeliest].astype(np.float64) - logsumexp
            self.top_logprobs[row] = np.minimum(top_logprobs, 0.0)

    def borrow_rows(self) -> None:
        """Copies the shared rows that the lender has filled so far."""
        lender = self.lender
        if lender is None:
            return
        end = min(self.num_shared_rows, lender.num_rows)
        if end > self.num_rows:
            rows = slice(self.num_rows, end)
            self.logprobs[rows] = lender.logprobs[rows]
            self.top_ids[rows] = lender.top_ids[rows, : self.num_top]
            self.top_logprobs[rows] = lender.top_logprobs[rows, : self.num_top]
            self.num_rows = end
        if self.num_rows >= self.num_shared_rows:
            self.lender = None

    def scored_tokens(self) -> Iterator[ScoredToken]:
        """Yields the prompt's tokens after the first. The scores must be complete."""
        tokens = self.token_ids[1:].tolist()
        for row, logprob in enumerate(self.logprobs.tolist()):
            top_ids = self.top_ids[row].tolist()
            likeliest = list(zip(top_ids, self.top_logprobs[row].tolist(), strict=True))
            yield ScoredToken(tokens[row], logprob, likeliest)

    def abandon(self) -> None:
        """Notes that the request has left the engine. Others may still copy the filled rows."""
        self.is_abandoned = True
        self.lender = None

    def check_finite(self) -> None:
        """Raises an NtxError if the model's output was not a number in any row."""
        if np.isnan(self.logprobs).any():
            check_finite(math.nan)

"""A token mask says which tokens may come next, under a grammar and a budget for reasoning."""

from collections import deque
from typing import Protocol

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.chat.reasoning import ReasoningBudget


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


class TokenMask:
    """Follows one answer. A forced token is sampled like any other, so drafts need not know."""

    def __init__(self, constraint: Constraint | None, budget: ReasoningBudget | None) -> None:
        self.has_cut_reasoning = False  # The budget has forced a token on the model.
        self._constraint = constraint
        self._budget = budget
        self._forced_ids: deque[int] = deque()
        self._allowed: Array | None = None  # This is kept until the next token.

    def allowed(self) -> Array | None:
        """Returns what `Constraint.allowed` does, or None if every token is allowed."""
        if self._allowed is None:
            self._allowed = self._compute_allowed()
        return self._allowed

    def push(self, token: int) -> None:
        """Advances past a token that was sampled under a mask."""
        self._allowed = None
        if self._forced_ids:
            self._forced_ids.popleft()
            self.has_cut_reasoning = True
        if self._constraint:
            self._constraint.push(token)

    def limit_reasoning(self, num_tokens: int) -> None:
        """Starts to close the open reasoning, if its tokens have used up the budget."""
        if self._budget and num_tokens >= self._budget.max_tokens and not self._forced_ids:
            self._forced_ids.extend(self._budget.closing_ids)

    def _compute_allowed(self) -> Array | None:
        allowed = self._constraint.allowed() if self._constraint else None
        if not self._forced_ids:
            return allowed
        token = self._forced_ids[0]
        if allowed is not None and not allowed[token]:
            self._forced_ids.clear()  # The grammar wins, and the budget tries again later.
            return allowed
        only_token = np.zeros(token + 1, bool)
        only_token[token] = True
        return only_token


def keep_allowed(top_logits: TopLogits, allowed: Array, suppressed_ids: Array) -> TopLogits:
    """Drops the tokens that are suppressed or not allowed. Log-probabilities stay the row's."""
    tokens, logits, logsumexp = top_logits
    # An id past the end of `allowed` is clipped to the False that is appended here.
    is_allowed = np.append(allowed, False).take(tokens, mode="clip")
    if len(suppressed_ids):
        is_allowed &= ~np.isin(tokens, suppressed_ids)
    return TopLogits(tokens[is_allowed], logits[is_allowed], logsumexp)

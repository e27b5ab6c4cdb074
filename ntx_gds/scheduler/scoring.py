"""Scores prompts from the rows of their passes, and lets prompts with a common start share scores.

A cached prefix has KV but no logits. So a prompt that is to be scored may skip only the rows whose
scores it can copy from an earlier prompt, its *lender*. The lender may compute them in the same
pass. That is how the choices of a multiple-choice question compute their context once.
"""

from collections import deque
from collections.abc import Mapping

import numpy as np

from ntx_gds.backend.ops.core import LOGIT_ROWS
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.sampling.prompt_scores import PromptScores
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sizes import MIB

# The latest prompts stay as lenders, up to both of these limits.
_MAX_LENDERS = 128
_MAX_LENDER_BYTES = 32 * MIB


class Lenders:
    """Remembers the scores of the latest prompts, whether or not those have run yet."""

    def __init__(self) -> None:
        self._latest: deque[PromptScores] = deque()
        self._nbytes = 0

    def add(self, scores: PromptScores) -> None:
        """Gives a new prompt the lender that shares the most rows with it, and remembers it."""
        for earlier in self._latest:
            num_rows = _rows_to_lend(earlier, scores)
            if num_rows > scores.num_shared_rows:
                scores.lender = earlier
                scores.num_shared_rows = num_rows
        scores.borrow_rows()

        self._latest.append(scores)
        self._nbytes += scores.nbytes
        while len(self._latest) > _MAX_LENDERS or self._nbytes > _MAX_LENDER_BYTES:
            self._nbytes -= self._latest.popleft().nbytes


def _rows_to_lend(lender: PromptScores, borrower: PromptScores) -> int:
    if lender.num_top < borrower.num_top:
        return 0
    length = min(len(lender.token_ids), len(borrower.token_ids))
    differences = np.flatnonzero(lender.token_ids[:length] != borrower.token_ids[:length])
    num_common_tokens = int(differences[0]) if len(differences) else length
    num_rows = num_common_tokens - 1  # The row of the last common token scores different tokens.
    return min(num_rows, lender.num_rows) if lender.is_abandoned else num_rows


def max_start(request: GenerationRequest, spans: Mapping[GenerationRequest, range]) -> int:
    """Returns the furthest position from which the request's prefill may start.

    `spans` has the positions of the prompts whose rows come before this one's in the pass.
    """
    last_position = len(request.token_ids) - 1  # Its logits are needed for the next token.
    scores = request.prompt_scores
    if scores is None:
        return last_position

    scores.borrow_rows()
    num_rows = scores.num_rows
    if scores.lender:
        for other, span in spans.items():
            if other.prompt_scores is scores.lender:
                num_rows = max(num_rows, min(span.stop, scores.num_shared_rows))
    return last_position if num_rows == scores.total_rows else num_rows


def score_prompts(
    runner: ModelRunner, batch: Batch, spans: Mapping[GenerationRequest, range]
) -> None:
    """Fills the scores of the prompts that the batch has just computed, in row order. Blocks."""
    first_rows = dict(zip(batch.sequences, batch.starts, strict=True))
    for request, span in spans.items():
        scores = request.prompt_scores
        if scores is None or request.sequence not in first_rows:  # It may have been dropped.
            continue
        scores.borrow_rows()
        positions = range(scores.num_rows, min(span.stop, scores.total_rows))
        assert not positions or positions.start >= span.start
        row_offset = first_rows[request.sequence] - span.start
        for start in positions[::LOGIT_ROWS]:
            stop = min(start + LOGIT_ROWS, positions.stop)
            logits = runner.logits(range(row_offset + start, row_offset + stop))
            next_logits = runner.pick_logits(logits, request.token_ids[start + 1 : stop + 1])
            top_logits = runner.ops.top_logits(logits, max(scores.num_top, 1))
            for row_logits, next_logit in zip(top_logits, next_logits.tolist(), strict=True):
                scores.add_row(row_logits, next_logit)

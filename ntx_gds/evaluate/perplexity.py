"""Perplexity by llama.cpp's method: separate windows of one context, scored on their second halves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import logsumexp
from ntx_gds.backend.ops.core import LOGIT_ROWS
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.sampling.sampler import check_finite


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    standard_error: float
    chunks: int
    scored_tokens: int


def split_windows(tokens: list[int], context: int, bos: int | None) -> list[list[int]]:
    """With `bos`, it replaces each window's first token."""
    if context < 4:
        raise NtxError(f"-c {context} leaves nothing to score. Use 4 or more.")
    if len(tokens) < context:
        raise NtxError(
            f"The text has {len(tokens)} tokens, fewer than one context of {context}. Lower -c, or add text."
        )
    windows = [
        tokens[first : first + context] for first in range(0, len(tokens) - context + 1, context)
    ]
    return windows if bos is None else [[bos, *window[1:]] for window in windows]


def measure_perplexity(
    runner: ModelRunner, windows: Sequence[list[int]], reporter: Reporter
) -> Perplexity:
    scores = []
    with reporter.progress(f"Scoring {len(windows)} chunks", len(windows)) as advance:
        for window in windows:
            scores.append(_surprisals(runner, window))
            advance(1)
    surprisals = np.concatenate(scores)
    value = math.exp(min(surprisals.mean(), 700))
    return Perplexity(
        value,
        value * surprisals.std() / math.sqrt(max(len(surprisals) - 1, 1)),
        len(windows),
        len(surprisals),
    )


def _surprisals(runner: ModelRunner, window: list[int]) -> Array:
    batch, sequence = Batch(), CachedSequence()
    scored = batch.append(runner.pages, sequence, window)[len(window) // 2 : -1]
    runner.forward(batch)
    parts = []
    for first in range(0, len(scored), LOGIT_ROWS):
        rows = scored[first : first + LOGIT_ROWS]
        logits = runner.backend.to_host(runner.logits(rows))
        check_finite(totals := logsumexp(logits))
        parts.append(totals - logits[np.arange(len(rows)), window[rows.start + 1 : rows.stop + 1]])
    runner.pages.truncate(sequence, 0)
    return np.concatenate(parts)

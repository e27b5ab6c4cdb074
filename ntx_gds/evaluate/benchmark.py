"""Prefill and decode on seeded random tokens, as llama-bench runs them."""

import hashlib

import numpy as np

from ntx_gds.backend.tensor import Tensor
from ntx_gds.evaluate.draft_cycle import time_cycles
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runner.stats import PhaseStats
from ntx_gds.sampling.sampler import check_finite
from ntx_gds.speculative.draft_model import ModelDrafter
from ntx_gds.tokenizer.tokenizer import load_tokenizer


class Benchmark:
    """Every test starts after `depth` tokens. Each timed pass includes the head and the greedy choice of a token."""

    def __init__(self, runner: ModelRunner, depth: int, seed: int) -> None:
        self._runner, self._depth, self._seed = runner, depth, seed
        self._sequence = CachedSequence()
        if depth:
            self._pass(self._tokens(depth))
        self._state = (
            runner.states.read(self._sequence.state_slot) if runner.states and depth else None
        )

    def run(self, rows: int, passes: int, repetitions: int) -> tuple[PhaseStats, str]:
        """Times `passes` passes of `rows` tokens. Also returns a hash of the last logits."""
        runner, meter, tokens = self._runner, PhaseStats(), self._tokens(rows * passes)
        # The first pass compiles, the second captures a graph, and streamed passes end with the rings full as ever.
        for _ in range(1 if runner.plan.placement.slots else 2):
            self._rewind()
            logits = self._pass(tokens[:rows])
        for repetition in range(repetitions):
            if runner.model.expert_layers:  # the same tokens again would find their experts cached
                tokens = self._tokens(rows * passes, repetition + 1)
            self._rewind()
            for first in range(0, len(tokens), rows):
                with meter.one_pass(runner.weights, rows):
                    logits = self._pass(tokens[first : first + rows])
        return meter, hashlib.sha256(runner.backend.to_host(logits).tobytes()).hexdigest()[:16]

    def cycles(self, draft: ModelDrafter, repetitions: int) -> PhaseStats:
        """Run it last: it gives up the tokens of `depth` for a sequence of its own."""
        self._runner.pages.truncate(self._sequence, 0)
        tokenizer = load_tokenizer(self._runner.model.file)
        return time_cycles(
            self._runner, draft, tokenizer, self._tokens(max(self._depth, 1)), repetitions
        )

    def _rewind(self) -> None:
        self._runner.pages.truncate(self._sequence, self._depth)
        if self._runner.states and self._state is not None:
            self._runner.states.write(self._state, self._sequence.state_slot)

    def _tokens(self, count: int, draw: int = 0) -> list[int]:
        vocabulary = self._runner.model.dims.vocab_size
        rng = np.random.default_rng([self._seed, count, draw])
        tokens: list[int] = rng.integers(vocabulary, size=count).tolist()
        return tokens

    def _pass(self, tokens: list[int]) -> Tensor:
        runner, batch = self._runner, Batch()
        rows = batch.append(runner.pages, self._sequence, tokens)
        runner.forward(batch)
        logits = runner.logits(rows[-1:])
        check_finite(runner.ops.top_logits(logits, 1)[0].logsumexp)
        return logits

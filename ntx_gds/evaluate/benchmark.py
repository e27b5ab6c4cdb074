"""Prefill and decode on seeded random tokens, as llama-bench runs them."""

import hashlib

import numpy as np

from ntx_gds.backend.tensor import Tensor
from ntx_gds.evaluate.draft_cycle import time_cycles
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import Engine
from ntx_gds.runner.stats import Meter
from ntx_gds.sampling.sampler import check_finite
from ntx_gds.speculative.draft_model import ModelDraft
from ntx_gds.tokenizer.tokenizer import load_tokenizer


class Benchmark:
    """Every test starts after `depth` tokens. Each timed pass includes the head and the greedy choice of a token."""

    def __init__(self, engine: Engine, depth: int, seed: int) -> None:
        self._engine, self._depth, self._seed = engine, depth, seed
        self._sequence = CachedSequence()
        if depth:
            self._pass(self._tokens(depth))
        self._state = engine.states.read(self._sequence.slot) if engine.states and depth else None

    def run(self, rows: int, passes: int, repetitions: int) -> tuple[Meter, str]:
        """Times `passes` passes of `rows` tokens. Also returns a hash of the last logits."""
        engine, meter, tokens = self._engine, Meter(), self._tokens(rows * passes)
        # The first pass compiles, the second captures a graph, and streamed passes end with the rings full as ever.
        for _ in range(1 if engine.plan.placement.slots else 2):
            self._rewind()
            logits = self._pass(tokens[:rows])
        for repetition in range(repetitions):
            if engine.model.stacks:  # the same tokens again would find their experts cached
                tokens = self._tokens(rows * passes, repetition + 1)
            self._rewind()
            for first in range(0, len(tokens), rows):
                with meter.one_pass(engine.weights, rows):
                    logits = self._pass(tokens[first : first + rows])
        return meter, hashlib.sha256(engine.backend.to_host(logits).tobytes()).hexdigest()[:16]

    def cycles(self, draft: ModelDraft, repetitions: int) -> Meter:
        """Run it last: it gives up the tokens of `depth` for a sequence of its own."""
        self._engine.pages.truncate(self._sequence, 0)
        tokenizer = load_tokenizer(self._engine.model.file)
        return time_cycles(self._engine, draft, tokenizer, self._tokens(max(self._depth, 1)), repetitions)

    def _rewind(self) -> None:
        self._engine.pages.truncate(self._sequence, self._depth)
        if self._engine.states and self._state is not None:
            self._engine.states.write(self._state, self._sequence.slot)

    def _tokens(self, count: int, draw: int = 0) -> list[int]:
        vocabulary = self._engine.model.dims.vocabulary
        rng = np.random.default_rng([self._seed, count, draw])
        tokens: list[int] = rng.integers(vocabulary, size=count).tolist()
        return tokens

    def _pass(self, tokens: list[int]) -> Tensor:
        engine, batch = self._engine, Batch()
        rows = batch.append(engine.pages, self._sequence, tokens)
        engine.forward(batch)
        logits = engine.logits(rows[-1:])
        check_finite(engine.ops.candidates(logits, 1)[0].log_total)
        return logits

"""Times whole speculative cycles on any weights, by forcing the tree's depth and how much of it is accepted."""

from collections import deque
from collections.abc import Sequence
from itertools import islice

from ntx_gds.backend.ops.core import Candidates
from ntx_gds.planner.tree_shape import SELF
from ntx_gds.report import Reporter
from ntx_gds.runner.model_runner import Engine
from ntx_gds.runner.stats import Meter
from ntx_gds.sampling.request import Generation
from ntx_gds.sampling.sampler import Sampling
from ntx_gds.scheduler.loop import Scheduler
from ntx_gds.speculative.draft_model import Appetite, ModelDraft
from ntx_gds.speculative.speculator import Speculator, Trees
from ntx_gds.speculative.tree import Node
from ntx_gds.tokenizer.tokenizer import Tokenizer

CYCLE_TOKENS = 8
_WARM_UP_CYCLES = 2  # the first compiles, the second captures graphs


class _Scripted(Generation):
    """Samples as ever, then takes the script's token instead."""

    script: deque[int]

    def _choose(self, candidates: Candidates, at: int | None) -> tuple[int, float]:
        token, logprob = super()._choose(candidates, at)
        return self.script.popleft() if self.script else token, logprob


class _Forcing(Speculator):
    def propose(self, generations: Sequence[Generation], nodes: int) -> Trees:
        (generation,) = generations
        assert self._model and isinstance(generation, _Scripted)
        root = Node(generation.history[-1])
        self._model.grow(root, generation, nodes, Appetite(forced=True))
        path, node = max(root.best_first(), key=lambda node: node.depth).path()[: CYCLE_TOKENS - 1], root
        for token in path:
            node = node.child(token, 0.9 * node.chance)
        unoffered = min(set(range(len(node.children) + 1)) - node.children.keys())
        generation.script = deque([*path, unoffered])
        return {generation: list(islice(root.best_first(), nodes))}


def cycle_context(cycles: int) -> int:
    """The tokens that `time_cycles` adds to its prompt, with room for the last tree's depth."""
    return CYCLE_TOKENS * (_WARM_UP_CYCLES + cycles) + SELF.levels + 2


def time_cycles(engine: Engine, draft: ModelDraft, tokenizer: Tokenizer, prompt: Sequence[int], cycles: int) -> Meter:
    generation = _Scripted(prompt, tokenizer, Sampling(seed=0), engine.plan.capacity.context)
    generation.script, generation.stop_ids = deque(), frozenset()
    scheduler = Scheduler(engine, _Forcing(engine, draft, fixed=True), Reporter())
    for number, _ in enumerate(islice(scheduler.run([generation]), 1 + _WARM_UP_CYCLES + cycles)):
        if number == _WARM_UP_CYCLES:
            scheduler.decode = Meter()
    return scheduler.decode

"""Times whole speculative cycles on any weights, by forcing the tree's depth and how much of it is accepted."""

from collections import deque
from collections.abc import Sequence
from itertools import count, islice

from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.planner.tree_shape import SELF
from ntx_gds.report import Reporter
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runner.stats import PhaseStats
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.speculative.draft_model import GrowthBudget, ModelDrafter
from ntx_gds.speculative.speculator import Speculator, Trees
from ntx_gds.speculative.tree import Node
from ntx_gds.tokenizer.tokenizer import Tokenizer

CYCLE_TOKENS = 8
_WARM_UP_CYCLES = 2  # the first compiles, the second captures graphs


class _Scripted(GenerationRequest):
    """Samples as ever, then takes the script's token instead."""

    script: deque[int]

    def _choose(self, candidates: TopLogits, at: int | None) -> tuple[int, float]:
        token, logprob = super()._choose(candidates, at)
        return self.script.popleft() if self.script else token, logprob


class _Forcing(Speculator):
    def propose(self, requests: Sequence[GenerationRequest], nodes: int) -> Trees:
        (request,) = requests
        assert self._model and isinstance(request, _Scripted)
        root = Node(request.token_ids[-1])
        self._model.grow(root, request, nodes, GrowthBudget(forced=True))
        path, node = (
            max(root.best_first(), key=lambda node: node.depth).path()[: CYCLE_TOKENS - 1],
            root,
        )
        for token in path:
            node = node.child(token, 0.9 * node.path_prob)
        unoffered = min(set(range(len(node.children) + 1)) - node.children.keys())
        request.script = deque([*path, unoffered])
        return {request: list(islice(root.best_first(), nodes))}


def cycle_context(cycles: int) -> int:
    """The tokens that `time_cycles` adds to its prompt, with room for the last tree's depth."""
    return CYCLE_TOKENS * (_WARM_UP_CYCLES + cycles) + SELF.levels + 2


def time_cycles(
    runner: ModelRunner,
    draft: ModelDrafter,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    cycles: int,
) -> PhaseStats:
    request = _Scripted(prompt, tokenizer, SamplerConfig(seed=0), runner.plan.capacity.context)
    request.script, request.stop_ids = deque(), frozenset()
    engine = EngineLoop(runner, _Forcing(runner, draft, fixed=True), Reporter())
    passes = count(1)

    def on_pass() -> None:
        timed_cycles = next(passes) - 1 - _WARM_UP_CYCLES  # The first pass is the prefill.
        if timed_cycles == 0:
            engine.decode = PhaseStats()
        if timed_cycles == cycles:
            engine.cancel(request)

    engine.complete([request], on_pass)
    return engine.decode

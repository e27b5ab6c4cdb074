"""This benchmark times whole speculative cycles on any weights, even random ones.

It forces the depth of each tree, and how many of its tokens are accepted. All the work of drafting,
verifying and sampling is real.
"""

from collections import deque
from collections.abc import Sequence
from itertools import count, islice

from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.planner.tree_shape import SELF_DRAFT_TREE
from ntx_gds.report import Reporter
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runner.stats import PhaseStats
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import SampledToken
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.speculative.draft_model import ModelDrafter
from ntx_gds.speculative.speculator import Speculator, Trees
from ntx_gds.speculative.tree import Node
from ntx_gds.speculative.tree_growth import GrowthBudget
from ntx_gds.tokenizer.tokenizer import Tokenizer

TOKENS_PER_CYCLE = 8
_WARM_UP_CYCLES = 2  # The first compiles kernels, and the second captures CUDA graphs.
_FORCED_DRAFT_PROB = 0.9  # This keeps the accepted path among the tree's best nodes.


class _ScriptedRequest(GenerationRequest):
    """Samples as usual, and then takes the next token of its script instead, if there is one."""

    def __init__(self, prompt: Sequence[int], tokenizer: Tokenizer, context: int) -> None:
        super().__init__(prompt, tokenizer, SamplerConfig(seed=0), context)
        self.stop_ids = frozenset()
        self.script: deque[int] = deque()

    def _choose_token(self, top_logits: TopLogits, index: int | None) -> SampledToken:
        token, logprob = super()._choose_token(top_logits, index)
        if self.script:
            token = self.script.popleft()
        return token, logprob


class _ForcedSpeculator(Speculator):
    """Grows a full tree, and scripts the request to accept the start of its deepest path."""

    def propose(self, requests: Sequence[GenerationRequest], max_nodes: int) -> Trees:
        (request,) = requests
        assert self._drafter and isinstance(request, _ScriptedRequest)
        root = Node(request.token_ids[-1])
        while not self._drafter.prepare(requests):
            pass  # Each call catches up on more of the prompt.
        self._drafter.grow({request: root}, max_nodes, GrowthBudget(forced=True))

        deepest = max(root.best_first(), key=lambda node: node.depth)
        accepted_tokens = deepest.path()[: TOKENS_PER_CYCLE - 1]
        node = root
        for token in accepted_tokens:
            node = node.add_child(token, _FORCED_DRAFT_PROB * node.path_prob)

        # A token that was not drafted ends the cycle.
        last_token = 0
        while last_token in node.children:
            last_token += 1
        request.script = deque([*accepted_tokens, last_token])
        return {request: list(islice(root.best_first(), max_nodes))}


def cycle_context(cycles: int) -> int:
    """Returns the context that `time_cycles` needs beyond its prompt, last tree included."""
    return TOKENS_PER_CYCLE * (_WARM_UP_CYCLES + cycles) + SELF_DRAFT_TREE.levels + 2


def time_cycles(
    runner: ModelRunner,
    drafter: ModelDrafter,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    num_cycles: int,
) -> PhaseStats:
    """Prefills the prompt, warms up, and returns the statistics of `num_cycles` cycles."""
    request = _ScriptedRequest(prompt, tokenizer, runner.plan.capacity.context)
    speculator = _ForcedSpeculator(runner, drafter, fixed_size=True)
    engine = EngineLoop(runner, speculator, Reporter())
    pass_numbers = count(1)

    def on_pass() -> None:
        timed_cycles = next(pass_numbers) - 1 - _WARM_UP_CYCLES  # The first pass is the prefill.
        if timed_cycles == 0:
            engine.decode = PhaseStats()
        if timed_cycles == num_cycles:
            engine.cancel(request)

    engine.complete([request], on_pass)
    return engine.decode

"""Steps answers together, a pass at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from ntx_gds.backend.ops.core import LOGIT_ROWS, PAGE_SIZE
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runner.stats import PhaseStats, Stopwatch
from ntx_gds.sampling.request import GenerationRequest, sample_batch
from ntx_gds.scheduler.scheduler import Scheduler
from ntx_gds.sizes import ceil_div
from ntx_gds.speculative.draft_model import Committed
from ntx_gds.speculative.speculator import Speculator, Trees, bare_roots
from ntx_gds.speculative.tree import Node

_HEAD_BATCH = (
    16  # nodes of a tree that go through the head at once: the next one, and the likeliest below it
)


class EngineLoop:
    """For one thread. A pass that reads any prompt counts as prefill, and has no trees."""

    def __init__(
        self,
        runner: ModelRunner,
        speculator: Speculator | None,
        reporter: Reporter,
        prefixes: PrefixCache | None = None,
    ) -> None:
        self.runner, self._speculator, self._reporter = runner, speculator, reporter
        self._prefix_cache = prefixes or PrefixCache(runner.pages, runner.kv)
        self._scheduler = Scheduler(
            self._prefix_cache, runner.plan.capacity, speculator.release if speculator else None
        )
        self.waiting, self.running = self._scheduler.waiting, self._scheduler.running
        self.max_seqs, self.pages_total = runner.plan.capacity.sequences, runner.plan.capacity.pages
        self.prefill, self.decode = PhaseStats(), PhaseStats()
        self.generated_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def pages_in_use(self) -> int:
        """Prefixes that are only kept for later do not count."""
        return self.pages_total - self._prefix_cache.available

    @property
    def preemptions(self) -> int:
        return self._scheduler.preemptions

    def add(self, request: GenerationRequest) -> None:
        if request.remaining_tokens:
            self.waiting.append(request)

    def cancel(self, request: GenerationRequest) -> None:
        """Ends it. What the model has read of it stays cached."""
        request.remaining_tokens = 0
        self._scheduler.remove(request)

    def step(self) -> list[GenerationRequest]:
        """One pass. Returns those that took part, some of which may have ended."""
        new = self._scheduler.next_pass()
        if not (running := list(self.running)):
            return []
        before = sum(len(each.output_ids) for each in running)
        self._prefill(running, new) if new else self._decode(running)
        self.generated_tokens += sum(len(each.output_ids) for each in running) - before
        self._scheduler.passed()
        return running

    def run(self, requests: Iterable[GenerationRequest]) -> Iterator[None]:
        """Yields after each pass until all have ended, and raises the first one's error. Leaves nothing cached."""
        for request in requests:
            self.add(request)
        try:
            while self.busy:
                for request in self.step():
                    if request.error:
                        raise request.error
                yield
        finally:
            for request in [*self.waiting, *self.running]:
                self.cancel(request)
            self._prefix_cache.clear()

    def _prefill(
        self, running: Sequence[GenerationRequest], new: Sequence[GenerationRequest]
    ) -> None:
        tokens = sum(len(each.token_ids) - each.sequence.length for each in new)
        with (
            self._reporter.progress(
                f"Reading {tokens} tokens", self.runner.model.layers
            ) as advance,
            self.prefill.one_pass(self.runner.weights, tokens),
        ):
            if self._speculator:
                for request in new:
                    self._speculator.admit(request)
            self._pass(bare_roots(running), advance)

    def _decode(self, running: Sequence[GenerationRequest]) -> None:
        with self.decode.one_pass(self.runner.weights, 0):
            if self._speculator:
                trees = self._speculator.propose(running, self._room_for_trees(len(running)))
                self._speculator.learn_tokens(trees, drawn := self._pass(trees, None))
            else:
                drawn = self._pass(bare_roots(running), None)
        self.decode.tokens += sum(map(len, drawn.values()))

    def _room_for_trees(self, count: int) -> int:
        """The nodes that each may have. Guesses get spare rows and pages, and never preempt a sequence."""
        capacity = self.runner.plan.capacity
        nodes = min(capacity.tree_nodes, capacity.rows // count)
        if self.runner.pages.is_recurrent:
            nodes = min(nodes, 1 + self.runner.pages.records // count)
        pages = min(self._prefix_cache.available, count * ceil_div(nodes, PAGE_SIZE))
        self._prefix_cache.make_room(pages)
        return min(nodes, 1 + pages // count * PAGE_SIZE)

    def _pass(
        self, trees: Trees, advance: Callable[[float], None] | None
    ) -> dict[GenerationRequest, list[int]]:
        runner, batch, watch = self.runner, Batch(), Stopwatch(self.runner.backend)
        rows, reads = dict[Node, int](), list[Committed]()
        for request, (root, *guesses) in trees.items():
            sequence = request.sequence
            unread = request.token_ids[sequence.length :]
            reads.append(
                Committed(request, list(batch.append(runner.pages, sequence, unread)), unread[1:])
            )
            rows[root] = reads[-1].rows[-1]
            if guesses:
                numbers = {node: number for number, node in enumerate([root, *guesses], -1)}
                tokens, parents = (
                    [n.token for n in guesses],
                    [numbers[n.parent] for n in guesses if n.parent],
                )
                rows.update(
                    zip(
                        guesses,
                        batch.grow_tree(runner.pages, sequence, tokens, parents),
                        strict=True,
                    )
                )
        runner.forward(batch, advance)
        paths, drawn = self._walk(trees, rows)
        if self._speculator:
            for read, (request, (root, *accepted)) in zip(reads, paths.items(), strict=True):
                read.rows.extend(rows[node] for node in accepted)
                read.next_tokens.extend(max(token, 0) for token in drawn[request])
                runner.commit(request.sequence, [rows[node] - rows[root] - 1 for node in accepted])
            self._speculator.follow(reads)
            self._speculator.learn_pass(len(batch.tokens), watch)
        return drawn

    def _walk(
        self, trees: Trees, rows: dict[Node, int]
    ) -> tuple[Trees, dict[GenerationRequest, list[int]]]:
        """A tree is only a cache of logits: the sampler draws as ever, for as long as its tokens have a row."""
        runner, walking = self.runner, deque(trees)
        paths, drawn = (
            {each: tree[:1] for each, tree in trees.items()},
            {each: list[int]() for each in trees},
        )
        while walking:
            turn = [walking.popleft() for _ in range(min(len(walking), LOGIT_ROWS))]
            each = min(_HEAD_BATCH, LOGIT_ROWS // len(turn))
            nodes = [
                node for one in turn for node in _likeliest(paths[one][-1], each) if node in rows
            ]
            wanted = max(one.num_logits_needed(runner.model.dims.vocab_size) for one in turn)
            found = dict(
                zip(
                    nodes,
                    runner.ops.top_logits(runner.logits([rows[n] for n in nodes]), wanted),
                    strict=True,
                )
            )
            while turn:
                drawing, turn = turn, []
                tokens = sample_batch(drawing, [found[paths[one][-1]] for one in drawing])
                for request, token in zip(drawing, tokens, strict=True):
                    drawn[request].append(token)
                    if (
                        request.remaining_tokens
                        and (child := paths[request][-1].children.get(token))
                        and child in rows
                    ):
                        paths[request].append(child)
                        (turn if child in found else walking).append(request)
        return paths, drawn


def _likeliest(node: Node, count: int) -> Iterable[Node]:
    return islice(node.best_first(), count) if node.children else (node,)

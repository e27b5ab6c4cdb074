"""Steps answers together, a pass at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from ntx_gds.backend.ops.core import LOGIT_ROWS, PAGE_ENTRIES
from ntx_gds.kvcache.prefix_cache import Prefixes
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import Engine
from ntx_gds.runner.stats import Meter, Stopwatch
from ntx_gds.sampling.request import Generation, draw_together
from ntx_gds.scheduler.scheduler import Admission
from ntx_gds.sizes import ceil_div
from ntx_gds.speculative.draft_model import Read
from ntx_gds.speculative.speculator import Speculator, Trees, bare_roots
from ntx_gds.speculative.tree import Node

_LOOKAHEAD = 16  # nodes of a tree that go through the head at once: the next one, and the likeliest below it


class Scheduler:
    """For one thread. A pass that reads any prompt counts as prefill, and has no trees."""

    def __init__(
        self, engine: Engine, speculator: Speculator | None, reporter: Reporter, prefixes: Prefixes | None = None
    ) -> None:
        self.engine, self._speculator, self._reporter = engine, speculator, reporter
        self._prefixes = prefixes or Prefixes(engine.pages, engine.kv)
        self._admission = Admission(self._prefixes, engine.plan.capacity, speculator.release if speculator else None)
        self.waiting, self.running = self._admission.waiting, self._admission.running
        self.max_seqs, self.pages_total = engine.plan.capacity.sequences, engine.plan.capacity.pages
        self.prefill, self.decode = Meter(), Meter()
        self.generated_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def pages_in_use(self) -> int:
        """Prefixes that are only kept for later do not count."""
        return self.pages_total - self._prefixes.available

    @property
    def preemptions(self) -> int:
        return self._admission.preemptions

    def add(self, generation: Generation) -> None:
        if generation.room:
            self.waiting.append(generation)

    def cancel(self, generation: Generation) -> None:
        """Ends it. What the model has read of it stays cached."""
        generation.room = 0
        self._admission.remove(generation)

    def step(self) -> list[Generation]:
        """One pass. Returns those that took part, some of which may have ended."""
        new = self._admission.next_pass()
        if not (running := list(self.running)):
            return []
        before = sum(len(each.tokens) for each in running)
        self._prefill(running, new) if new else self._decode(running)
        self.generated_tokens += sum(len(each.tokens) for each in running) - before
        self._admission.passed()
        return running

    def run(self, generations: Iterable[Generation]) -> Iterator[None]:
        """Yields after each pass until all have ended, and raises the first one's error. Leaves nothing cached."""
        for generation in generations:
            self.add(generation)
        try:
            while self.busy:
                for generation in self.step():
                    if generation.error:
                        raise generation.error
                yield
        finally:
            for generation in [*self.waiting, *self.running]:
                self.cancel(generation)
            self._prefixes.clear()

    def _prefill(self, running: Sequence[Generation], new: Sequence[Generation]) -> None:
        tokens = sum(len(each.history) - each.sequence.length for each in new)
        with (
            self._reporter.progress(f"Reading {tokens} tokens", self.engine.model.layers) as advance,
            self.prefill.one_pass(self.engine.weights, tokens),
        ):
            if self._speculator:
                for generation in new:
                    self._speculator.admit(generation)
            self._pass(bare_roots(running), advance)

    def _decode(self, running: Sequence[Generation]) -> None:
        with self.decode.one_pass(self.engine.weights, 0):
            if self._speculator:
                trees = self._speculator.propose(running, self._room_for_trees(len(running)))
                self._speculator.learn_tokens(trees, drawn := self._pass(trees, None))
            else:
                drawn = self._pass(bare_roots(running), None)
        self.decode.tokens += sum(map(len, drawn.values()))

    def _room_for_trees(self, count: int) -> int:
        """The nodes that each may have. Guesses get spare rows and pages, and never preempt a sequence."""
        capacity = self.engine.plan.capacity
        nodes = min(capacity.tree_nodes, capacity.rows // count)
        if self.engine.pages.is_recurrent:
            nodes = min(nodes, 1 + self.engine.pages.records // count)
        pages = min(self._prefixes.available, count * ceil_div(nodes, PAGE_ENTRIES))
        self._prefixes.make_room(pages)
        return min(nodes, 1 + pages // count * PAGE_ENTRIES)

    def _pass(self, trees: Trees, advance: Callable[[float], None] | None) -> dict[Generation, list[int]]:
        engine, batch, watch = self.engine, Batch(), Stopwatch(self.engine.backend)
        rows, reads = dict[Node, int](), list[Read]()
        for generation, (root, *guesses) in trees.items():
            sequence = generation.sequence
            unread = generation.history[sequence.length :]
            reads.append(Read(generation, list(batch.append(engine.pages, sequence, unread)), unread[1:]))
            rows[root] = reads[-1].rows[-1]
            if guesses:
                numbers = {node: number for number, node in enumerate([root, *guesses], -1)}
                tokens, parents = [n.token for n in guesses], [numbers[n.parent] for n in guesses if n.parent]
                rows.update(zip(guesses, batch.grow_tree(engine.pages, sequence, tokens, parents), strict=True))
        engine.forward(batch, advance)
        paths, drawn = self._walk(trees, rows)
        if self._speculator:
            for read, (generation, (root, *accepted)) in zip(reads, paths.items(), strict=True):
                read.rows.extend(rows[node] for node in accepted)
                read.next_tokens.extend(max(token, 0) for token in drawn[generation])
                engine.commit(generation.sequence, [rows[node] - rows[root] - 1 for node in accepted])
            self._speculator.follow(reads)
            self._speculator.learn_pass(len(batch.tokens), watch)
        return drawn

    def _walk(self, trees: Trees, rows: dict[Node, int]) -> tuple[Trees, dict[Generation, list[int]]]:
        """A tree is only a cache of logits: the sampler draws as ever, for as long as its tokens have a row."""
        engine, walking = self.engine, deque(trees)
        paths, drawn = {each: tree[:1] for each, tree in trees.items()}, {each: list[int]() for each in trees}
        while walking:
            turn = [walking.popleft() for _ in range(min(len(walking), LOGIT_ROWS))]
            each = min(_LOOKAHEAD, LOGIT_ROWS // len(turn))
            nodes = [node for one in turn for node in _likeliest(paths[one][-1], each) if node in rows]
            wanted = max(one.wanted(engine.model.dims.vocabulary) for one in turn)
            found = dict(
                zip(nodes, engine.ops.candidates(engine.logits([rows[n] for n in nodes]), wanted), strict=True)
            )
            while turn:
                drawing, turn = turn, []
                tokens = draw_together(drawing, [found[paths[one][-1]] for one in drawing])
                for generation, token in zip(drawing, tokens, strict=True):
                    drawn[generation].append(token)
                    if generation.room and (child := paths[generation][-1].children.get(token)) and child in rows:
                        paths[generation].append(child)
                        (turn if child in found else walking).append(generation)
        return paths, drawn


def _likeliest(node: Node, count: int) -> Iterable[Node]:
    return islice(node.best_first(), count) if node.children else (node,)

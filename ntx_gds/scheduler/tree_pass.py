"""One pass verifies a tree of draft tokens for each request. A plain pass has only the roots."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from itertools import islice

from ntx_gds.backend.ops.core import LOGIT_ROWS, Ops, TopLogits
from ntx_gds.backend.tensor import Tensor
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.sampling.request import GenerationRequest, sample_batch
from ntx_gds.speculative.draft_model import Committed
from ntx_gds.speculative.speculator import Trees
from ntx_gds.speculative.tree import Node

SampledTokens = dict[GenerationRequest, list[int]]

# So many nodes of a tree go through the LM head at once: the next, and the likeliest below it.
_HEAD_BATCH = 16


class TreePass:
    """Builds a pass's batch, and turns its logits into tokens.

    Run `batch` through the model, then call `sample`, and then `commit` if there were drafts.
    A tree is only a cache of logits: the sampler works as it does without one, for as long as
    each token that it picks has a row. So a draft cannot change the text.

    Of a request in `prompt_spans`, the pass computes only those positions. It samples nothing for
    a prompt that goes on after them.
    """

    def __init__(
        self, runner: ModelRunner, trees: Trees, prompt_spans: Mapping[GenerationRequest, range]
    ) -> None:
        self.batch = Batch()
        self._runner = runner
        self._row_of: dict[Node, int] = {}
        self._committed: list[Committed] = []
        # Each path runs from the root through the nodes that have been accepted so far.
        self._paths: Trees = {}
        self._sampled: SampledTokens = {}
        for request, nodes in trees.items():
            span = prompt_spans.get(request)
            if span and span.stop < len(request.token_ids):
                self._add_rows(request, span.stop)
                continue
            self._add_root(request, nodes[0])
            if len(nodes) > 1:
                self._add_draft_nodes(request, nodes)

    def forget(self, requests: Collection[GenerationRequest]) -> None:
        """Follows the runner, which has dropped these requests' rows from a pass without drafts."""
        kept = []
        num_dropped_rows = 0
        for committed in self._committed:
            request = committed.request
            if request in requests:
                num_dropped_rows += len(committed.rows)
                self._paths.pop(request, None)
                continue
            committed.rows[:] = [row - num_dropped_rows for row in committed.rows]
            for root in self._paths.get(request, ()):
                self._row_of[root] -= num_dropped_rows
            kept.append(committed)
        self._committed = kept

    def sample(self) -> SampledTokens:
        """Samples each request's tokens until one leaves its tree. Blocks until the pass ends."""
        if not self._paths:
            self._runner.backend.compute.sync()
        needs_logits = deque(self._paths)
        while needs_logits:
            num_requests = min(len(needs_logits), LOGIT_ROWS)
            requests = [needs_logits.popleft() for _ in range(num_requests)]
            logits_of = self._compute_logits(requests)
            while requests:
                accepted = self._sample_one_token(requests, logits_of)
                requests = []
                for request in accepted:
                    if self._paths[request][-1] in logits_of:
                        requests.append(request)
                    else:
                        needs_logits.append(request)
        return self._sampled

    def commit(self) -> list[Committed]:
        """Keeps the accepted nodes in the KV cache, and drops the rest of each tree."""
        for committed in self._committed:
            request = committed.request
            if request not in self._paths:
                continue
            root, *accepted = self._paths[request]
            rows = [self._row_of[node] for node in accepted]
            committed.rows.extend(rows)
            # A request that failed has sampled -1, which has no embedding.
            committed.next_tokens.extend(max(token, 0) for token in self._sampled[request])
            first_draft_row = self._row_of[root] + 1
            self._runner.commit(request.sequence, [row - first_draft_row for row in rows])
        return self._committed

    def _add_rows(self, request: GenerationRequest, end: int) -> range:
        """Adds the tokens before position `end` that have no KV yet. Returns their rows."""
        start = request.sequence.length
        new_tokens = request.token_ids[start:end]
        next_tokens = request.token_ids[start + 1 : end + 1]
        rows = self.batch.append(self._runner.pages, request.sequence, new_tokens)
        self._committed.append(Committed(request, list(rows), next_tokens))
        return rows

    def _add_root(self, request: GenerationRequest, root: Node) -> None:
        """Adds all the tokens that have no KV yet. The last of them is the tree's root."""
        rows = self._add_rows(request, len(request.token_ids))
        self._row_of[root] = rows[-1]
        self._paths[request] = [root]
        self._sampled[request] = []

    def _add_draft_nodes(self, request: GenerationRequest, nodes: list[Node]) -> None:
        index_of = {node: index for index, node in enumerate(nodes, start=-1)}  # The root is -1.
        draft_nodes = nodes[1:]
        tokens = [node.token for node in draft_nodes]
        parents = [index_of[node.parent] for node in draft_nodes if node.parent]
        rows = self.batch.grow_tree(self._runner.pages, request.sequence, tokens, parents)
        self._row_of.update(zip(draft_nodes, rows, strict=True))

    def _compute_logits(self, requests: list[GenerationRequest]) -> "_NodeLogits":
        """Runs the LM head on the end of each request's path, and on likely nodes below it."""
        nodes_per_request = min(_HEAD_BATCH, LOGIT_ROWS // len(requests))
        nodes = []
        for request in requests:
            for node in _likeliest_nodes(self._paths[request][-1], nodes_per_request):
                if node in self._row_of:
                    nodes.append(node)

        vocab_size = self._runner.model.dims.vocab_size
        num_logits = max(request.num_logits_needed(vocab_size) for request in requests)
        logits = self._runner.logits([self._row_of[node] for node in nodes])
        return _NodeLogits(self._runner.ops, nodes, logits, num_logits)

    def _sample_one_token(
        self, requests: list[GenerationRequest], logits_of: "_NodeLogits"
    ) -> list[GenerationRequest]:
        """Samples a token for each request. Returns those whose token was in their tree."""
        logits = [logits_of.for_request(request, self._paths[request][-1]) for request in requests]
        tokens = sample_batch(requests, logits)
        accepted = []
        for request, token in zip(requests, tokens, strict=True):
            self._sampled[request].append(token)
            path = self._paths[request]
            child = path[-1].children.get(token)
            if child and child in self._row_of and not request.finished:
                path.append(child)
                accepted.append(request)
        return accepted


class _NodeLogits:
    """Holds the logits of some nodes, until the LM head runs again.

    Only their top logits are copied to the host, unless a request turns out to need more.
    """

    def __init__(self, ops: Ops, nodes: list[Node], logits: Tensor, num_logits: int) -> None:
        self._ops = ops
        self._row_of = {node: row for row, node in enumerate(nodes)}
        self._logits = logits
        self._top_logits = ops.top_logits(logits, num_logits)

    def __contains__(self, node: Node) -> bool:
        return node in self._row_of

    def for_request(self, request: GenerationRequest, node: Node) -> TopLogits:
        """Returns the logits from which a request samples the token after a node."""
        row = self._row_of[node]
        _, vocab_size = self._logits.shape
        if request.needs_whole_row(self._top_logits[row], vocab_size):
            return self._ops.top_logits(self._logits.rows(row, 1), vocab_size)[0]
        return self._top_logits[row]


def _likeliest_nodes(node: Node, count: int) -> Iterable[Node]:
    """Returns the node, and then its likeliest descendants, up to `count` in all."""
    if not node.children:
        return (node,)
    return islice(node.best_first(), count)

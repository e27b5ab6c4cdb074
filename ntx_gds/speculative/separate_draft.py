"""A separate draft model drafts with its own weights, and keeps its KV in the target's pages.

So its KV is shared, spilled and preempted along with the target's. But it lags: the draft model
*catches up* on a prompt after the target has read it, and on sampled tokens before it next drafts.
`CachedSequence.draft_length` says how far it has come, and the prefix cache remembers that for each
page. Pages from the disk come without the draft's part.

A recurrent draft model also needs its state. It saves a checkpoint near the end of each prompt,
from which the next turn resumes.
"""

from collections.abc import Sequence

from ntx_gds.backend.ops.core import LOGIT_ROWS, PAGE_SIZE
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.pages import CachedSequence, new_page_table
from ntx_gds.kvcache.state_checkpoints import CheckpointPolicy, StateCheckpoints
from ntx_gds.planner.fit import MIN_CHECKPOINTS
from ntx_gds.planner.tree_shape import DRAFT_MODEL_TREE
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.speculative.draft_model import Committed, ModelDrafter
from ntx_gds.speculative.tree_growth import GrowingTree

# A chat template may open the answer with a few tokens that it leaves out of past turns. So a
# checkpoint lies at least so many tokens before the end of its prompt.
_CHECKPOINT_MARGIN = 8


class SeparateDrafter(ModelDrafter):
    """Drafts with another model than the target."""

    def __init__(self, runner: ModelRunner, target: ModelRunner) -> None:
        super().__init__(runner, target, DRAFT_MODEL_TREE)
        runner.draft_for(target)
        self._pass_rows = runner.plan.capacity.rows
        # Each of these has the target's pages, and the draft's own length, tree and state slot.
        self._sequences: dict[GenerationRequest, CachedSequence] = {}
        self._checkpoints: StateCheckpoints | None = None
        if runner.states:
            policy = CheckpointPolicy(MIN_CHECKPOINTS)
            self._checkpoints = StateCheckpoints(runner.states, policy)

    def prepare(self, requests: Sequence[GenerationRequest]) -> Sequence[GenerationRequest]:
        """Catches up on new prompts, and on more tokens than the roots' pass has rows for.

        A long prompt may take several cycles, in which it gets no tree from the draft model.
        """
        if not requests:
            return requests
        max_lag = self._pass_rows // min(len(requests), LOGIT_ROWS) - 1
        behind = []
        for request in requests:
            length = self._follow_target(request).length
            if length < request.prompt_tokens - 1 or length < request.sequence.length - max_lag:
                behind.append(request)
        if not behind:
            return requests

        self._catch_up(behind)
        self._runner.backend.compute.sync()  # The cycle's time must not include this work.
        still_behind = {
            request
            for request in behind
            if self._sequences[request].length < request.sequence.length
        }
        return [request for request in requests if request not in still_behind]

    def after_target_pass(self, committed: Sequence[Committed], *, may_draft: bool) -> None:
        """Keeps up with a prompt of many chunks. Its last chunk waits until the first cycle."""
        unfinished = []
        for request, _, _ in committed:
            if request.sequence.length < len(request.token_ids) - 1:
                self._follow_target(request)
                unfinished.append(request)
        if unfinished:
            self._catch_up(unfinished)

    def release(self, request: GenerationRequest) -> None:
        sequence = self._sequences.pop(request, None)
        if sequence:
            # The pages are the target's, so only the state slot is given back.
            sequence.pages = new_page_table()
            self._runner.pages.truncate(sequence, 0)

    def _sequence_of(self, request: GenerationRequest) -> CachedSequence:
        return self._sequences[request]

    def _root_logits(self, trees: Sequence[GrowingTree]) -> Tensor:
        batch = Batch()
        root_rows = []
        for tree in trees:
            rows = self._add_tokens(batch, tree.request, end=len(tree.request.token_ids))
            root_rows.append(rows[-1])
        self._forward(batch)
        return self._runner.logits(root_rows)

    def _frontier_logits(self, trees: Sequence[GrowingTree]) -> Tensor:
        batch = self._frontier_batch(trees)
        self._forward(batch)
        return self._runner.logits(range(len(batch.tokens)))

    def _follow_target(self, request: GenerationRequest) -> CachedSequence:
        """Points the draft's sequence at the target's present pages, and at where it can resume."""
        target_sequence = request.sequence
        max_length = min(target_sequence.draft_length, target_sequence.length)
        sequence = self._sequences.setdefault(request, CachedSequence(token_ids=request.token_ids))
        sequence.pages = target_sequence.pages
        if self._checkpoints is None:
            sequence.length = max_length
        elif not 0 < sequence.length <= max_length:
            # The sequence is new, or it has been given a page without the draft's part.
            lengths = self._checkpoints.lengths(request.token_ids[:max_length])
            sequence.length = max(lengths, default=0)
            self._runner.pages.give_state_slot(sequence)
            self._checkpoints.restore(sequence, request.token_ids)
        return sequence

    def _catch_up(self, requests: Sequence[GenerationRequest]) -> None:
        """Queues passes over the tokens that the target has committed and the draft has not.

        It takes no more tokens than one pass of the target can, so that no answer waits long.
        """
        budget = self._target.plan.capacity.rows
        written_pages: set[int] = set()
        batch = Batch()
        for request in requests:
            sequence = self._sequences[request]
            self._skip_pages(request, written_pages)
            start = sequence.length
            end = min(request.sequence.length, start + budget)
            budget -= end - start
            written_pages.update(sequence.pages[start // PAGE_SIZE : end // PAGE_SIZE])

            checkpoint_length = self._checkpoint_length(request)
            while sequence.length < end:
                stop = min(end, sequence.length + self._pass_rows - len(batch.tokens))
                if sequence.length < checkpoint_length < stop:
                    stop = checkpoint_length
                self._add_tokens(batch, request, stop)
                if len(batch.tokens) == self._pass_rows or stop == checkpoint_length:
                    self._forward(batch)
                    batch = Batch()
                if self._checkpoints and stop == checkpoint_length:
                    self._checkpoints.save_at_release(sequence, request.token_ids, preempted=True)
        if batch.tokens:
            self._forward(batch)

    def _skip_pages(self, request: GenerationRequest, written_pages: set[int]) -> None:
        """Moves past the pages that the request shares with one whose rows come before its own."""
        if self._checkpoints:  # A recurrent state needs every token.
            return
        sequence = self._sequences[request]
        for index in range(sequence.length // PAGE_SIZE, request.sequence.length // PAGE_SIZE):
            if sequence.pages[index] not in written_pages:
                break
            sequence.length = (index + 1) * PAGE_SIZE
            request.sequence.draft_length = sequence.length

    def _checkpoint_length(self, request: GenerationRequest) -> int:
        """Returns the length at which to save the recurrent state, or 0 if there is none."""
        if self._checkpoints is None:
            return 0
        num_pages = max(request.prompt_tokens - _CHECKPOINT_MARGIN, 0) // PAGE_SIZE
        return num_pages * PAGE_SIZE

    def _add_tokens(self, batch: Batch, request: GenerationRequest, end: int) -> range:
        """Adds the request's next tokens, up to position `end`. Returns their rows."""
        sequence = self._sequences[request]
        new_tokens = request.token_ids[sequence.length : end]
        sequence.length = end
        request.sequence.draft_length = max(request.sequence.draft_length, end)
        # The draft model may have no embedding for a padding token of the target.
        known_tokens = [token if token < self._vocab_size else 0 for token in new_tokens]
        return batch.add_committed_rows(sequence, known_tokens)

    def _forward(self, batch: Batch) -> None:
        """Queues a pass, once the weights have left the pages that the target has handed out."""
        target = self._target
        target.pool.reserve(target.kv.pool_bytes(target.pages.top))
        self._runner.forward(batch)

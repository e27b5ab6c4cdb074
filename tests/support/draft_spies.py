"""These helpers watch a model drafter at work."""

from typing import NamedTuple

from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.speculative import draft_model


class DraftLogits(NamedTuple):
    """Holds what a drafter computed for the token after `token_ids` and then `path`."""

    token_ids: list
    path: list
    top_logits: TopLogits


def record_draft_logits(monkeypatch, override=None):
    """Returns a list that gets a `DraftLogits` for each node that a drafter runs.

    `override` takes one of those, and may return probabilities to draft by instead.
    """
    seen = []
    real_draft_probs = draft_model.draft_probs

    def spy(trees, top_logits, *args):
        probs = real_draft_probs(trees, top_logits, *args)
        nodes = [(tree.request, node) for tree in trees for node in tree.frontier]
        for row, (request, node) in enumerate(nodes):
            seen.append(DraftLogits(list(request.token_ids), node.path(), top_logits[row]))
            if override:
                probs[row] = override(seen[-1]) or probs[row]
        return probs

    monkeypatch.setattr(draft_model, "draft_probs", spy)
    return seen


def record_draft_batches(monkeypatch, target):
    """Returns a list that gets the batch of each pass of a draft model, a self-draft or MTP."""
    batches = []
    real_forward = ModelRunner.forward
    real_forward_mtp = ModelRunner.forward_mtp

    def forward(runner, batch, *args, **options):
        if runner is not target or options.get("self_draft"):
            batches.append(batch)
        return real_forward(runner, batch, *args, **options)

    def forward_mtp(runner, batch, hidden, **options):
        batches.append(batch)
        real_forward_mtp(runner, batch, hidden, **options)

    monkeypatch.setattr(ModelRunner, "forward", forward)
    monkeypatch.setattr(ModelRunner, "forward_mtp", forward_mtp)
    return batches

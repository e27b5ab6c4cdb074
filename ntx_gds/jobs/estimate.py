"""Estimates the size of what is left of a job, for the planner and the progress bar."""

from collections.abc import Iterable
from statistics import fmean

from ntx_gds.jobs.rows import BatchItem
from ntx_gds.planner.workload import BatchWorkload
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.responder import Responder
from ntx_gds.sampling.request import GenerationRequest

_UNBOUNDED_ANSWER_TOKENS = 256  # This is assumed where only the context bounds an answer.


def estimate_from_sample(
    sample: Iterable[BatchItem],
    num_items: int,
    responder: Responder,
    context: int,
    max_seqs: int | None,
) -> BatchWorkload:
    """Scales a sample up to `num_items`. An item with several choices is that many requests.

    A limit that reaches `context` is taken for a safety net, and not for its answer's length.
    """
    requests_per_item = []
    prompt_lengths = []
    answer_lengths = []
    for item in sample:
        try:
            requests = responder.accept(item.url, item.body, item.defaults).generations
        except RequestError:
            continue
        requests_per_item.append(len(requests))
        for request in requests:
            prompt_lengths.append(request.prompt_tokens)
            answer_lengths.append(_expected_answer_tokens(request, context))

    if not prompt_lengths:
        return BatchWorkload(num_items, prompt_tokens=1, answer_tokens=1, max_seqs=max_seqs)
    return BatchWorkload(
        requests=round(num_items * fmean(requests_per_item)),
        prompt_tokens=fmean(prompt_lengths),
        answer_tokens=fmean(answer_lengths),
        max_seqs=max_seqs,
    )


def _expected_answer_tokens(request: GenerationRequest, context: int) -> int:
    has_own_limit = request.prompt_tokens + request.remaining_tokens < context
    if has_own_limit:
        return request.remaining_tokens
    return min(request.remaining_tokens, _UNBOUNDED_ANSWER_TOKENS)

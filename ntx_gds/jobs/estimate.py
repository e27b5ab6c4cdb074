"""Guesses the size of what is left of a job, for the planner and the progress bar."""

from collections.abc import Iterable
from statistics import fmean

from ntx_gds.jobs.requests import Request
from ntx_gds.planner.workload import BatchWorkload
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.responder import Responder

_UNBOUNDED_ANSWER_TOKENS = 256  # assumed where only the context bounds an answer


def estimate(
    sample: Iterable[Request], lines: int, responder: Responder, context: int, max_seqs: int | None
) -> BatchWorkload:
    """`sample` stands for so many lines. A request for several choices counts as that many."""
    sizes = [size for request in sample if (size := _measure(request, responder, context))]
    if not sizes:
        return BatchWorkload(lines, 1, 1, max_seqs)
    prompts, answers = zip(*(pair for size in sizes for pair in size), strict=True)
    return BatchWorkload(
        round(lines * fmean(map(len, sizes))), fmean(prompts), fmean(answers), max_seqs
    )


def _measure(request: Request, responder: Responder, context: int) -> list[tuple[int, int]]:
    try:
        generations = responder.accept(request.url, request.body).generations
    except RequestError:
        return []
    sizes = [(each.prompt_tokens, each.remaining_tokens) for each in generations]
    return [
        (prompt, room if prompt + room < context else min(room, _UNBOUNDED_ANSWER_TOKENS))
        for prompt, room in sizes
    ]

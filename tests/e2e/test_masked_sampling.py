"""Checks on each backend that sampling under a mask needs no more than the top logits, mostly."""

import pytest

from ntx_gds.config import Settings
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.protocol.responder import CHAT_URL, Responder
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.request import GenerationRequest
from tests.support.chat_models import FAMILIES, user, write_family
from tests.support.requests import finish

SOME_TEXT = 'root ::= ([^"]{6} ("yes" | "no"))+'
BODIES = [
    {"grammar": SOME_TEXT, "top_k": 5},
    {"grammar": SOME_TEXT, "temperature": 0, "repeat_penalty": 1.3},
    {"grammar": SOME_TEXT, "top_k": 0},
    {"reasoning_budget": 4, "chat_template_kwargs": {"opened": True}, "temperature": 0},
    {"grammar": SOME_TEXT, "reasoning_budget": 4, "chat_template_kwargs": {"opened": True}},
    {},
]


@pytest.mark.parametrize("draft", ["none", "lookup"])
def test_the_top_logits_give_the_whole_rows_tokens(tmp_path, backend, draft, monkeypatch):
    path = write_family(tmp_path / "m.gguf", *FAMILIES["thinking"])
    settings = Settings(model=str(path), context=256, backend=backend, draft=draft)
    runtime = Runtime(settings, Reporter())
    responder = Responder(runtime)

    def answer_each(engine):
        generations = []
        for seed, fields in enumerate(BODIES):
            body = {"messages": user("yes no " * 5), "max_tokens": 40, "seed": seed} | fields
            generations += finish(engine, responder.accept(CHAT_URL, body).generations)
        assert not any(generation.error for generation in generations)
        return [generation.output_ids for generation in generations]

    decisions = []
    needs_whole_row = GenerationRequest.needs_whole_row

    def record_decision(*arguments):
        decisions.append(needs_whole_row(*arguments))
        return decisions[-1]

    monkeypatch.setattr(GenerationRequest, "needs_whole_row", record_decision)
    with runtime.engine(InteractiveWorkload(4), None) as engine:
        answers = answer_each(engine)
    assert 0 < sum(decisions) < len(decisions) / 2
    closing_id = runtime.tokenizer.vocabulary.special_ids["</think>"]
    assert closing_id in answers[3][:8] and closing_id in answers[4][:8]

    monkeypatch.setattr(GenerationRequest, "needs_whole_row", lambda *arguments: True)
    with runtime.engine(InteractiveWorkload(4), None) as engine:
        assert answer_each(engine) == answers

"""These helpers make requests, run them to their end and compare their answers."""

import pytest

from ntx_gds.config import Settings
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import SamplerConfig
from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.backends import random_tokens

CONTEXT = 96
SETTINGS = [
    SamplerConfig(0),
    SamplerConfig(0.7, seed=1),
    SamplerConfig(0.9, seed=2, presence_penalty=0.5, frequency_penalty=0.3),
]
PROMPTS = [random_tokens(45)[: 8 + 5 * n] + random_tokens(n, n) * 2 for n in range(9)]


def generations(path, prompts=PROMPTS, most=30, context=CONTEXT):
    tokenizer = load_tokenizer(open_gguf(path))
    return [
        GenerationRequest(prompt, tokenizer, SETTINGS[n % 3], context, most)
        for n, prompt in enumerate(prompts)
    ]


def finish(engine, answers):
    for answer in answers:
        engine.add(answer)
    while engine.busy:
        engine.step()
    assert engine.pages_in_use == 0
    return answers


def assert_same(answers, expected, tolerance=0.01):
    assert [each.output_ids for each in answers] == [each.output_ids for each in expected]
    for answer, other in zip(answers, expected, strict=True):
        assert answer.logprobs == pytest.approx(other.logprobs, abs=tolerance)


def scheduler_for(path, cache=None, reporter=None, **settings):
    runtime = Runtime(
        Settings(model=str(path), context=CONTEXT, backend="cpu", **settings),
        reporter or Reporter(),
    )
    return runtime.engine(InteractiveWorkload(4), cache)


def cached_after_restart(path, cache, prompts=PROMPTS[-1:], **options):
    with scheduler_for(path, cache, **options) as engine:
        return finish(engine, generations(path, prompts))[0]

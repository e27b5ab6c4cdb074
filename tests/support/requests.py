"""These helpers make requests, run them to their end and compare their answers."""

from contextlib import closing, contextmanager

import pytest

from ntx_gds.config import Settings
from ntx_gds.kvcache.disk_cache import DiskCache
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.backends import random_tokens

CONTEXT = 96
SAMPLER_CONFIGS = [
    SamplerConfig(temperature=0),
    SamplerConfig(temperature=0.7, seed=1),
    SamplerConfig(temperature=0.9, seed=2, presence_penalty=0.5, frequency_penalty=0.3),
]
# The prompts share prefixes of several lengths. Each ends with a repeat, for n-gram lookup.
PROMPTS = [random_tokens(45)[: 8 + 5 * n] + random_tokens(n, n) * 2 for n in range(9)]


def make_requests(path, prompts=PROMPTS, max_tokens=30, context=CONTEXT):
    """Makes a request for each prompt. They take the sampler configs in turn, greedy first."""
    tokenizer = load_tokenizer(open_gguf(path))
    requests = []
    for index, prompt in enumerate(prompts):
        config = SAMPLER_CONFIGS[index % len(SAMPLER_CONFIGS)]
        requests.append(
            GenerationRequest(prompt, tokenizer, config, context, max_tokens=max_tokens)
        )
    return requests


def finish(engine, requests):
    """Runs the requests to their end, and returns them. The prefix cache keeps their pages."""
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
    assert engine.pages_in_use == 0
    return requests


def assert_same_answers(requests, expected, tolerance=0.01):
    """Checks that the tokens are equal, and that their log-probabilities are close."""
    output_ids = [request.output_ids for request in requests]
    assert output_ids == [request.output_ids for request in expected]
    for request, other in zip(requests, expected, strict=True):
        assert request.logprobs == pytest.approx(other.logprobs, abs=tolerance)


def open_engine(path, prompt_cache=None, reporter=None, **options):
    """Returns a context manager for an engine loop like that of `serve`, on the CPU backend."""
    settings = Settings(model=str(path), context=CONTEXT, backend="cpu", **options)
    runtime = Runtime(settings, reporter or Reporter())
    return runtime.engine(InteractiveWorkload(4), prompt_cache)


@contextmanager
def engine_on(runner, prompt_cache):
    """Yields an engine loop with a prompt cache, on a runner that is loaded already."""
    with closing(DiskCache(prompt_cache, Reporter())) as disk_cache:
        prefix_cache = PrefixCache(runner.pages, runner.kv, disk_cache=disk_cache)
        yield EngineLoop(runner, None, Reporter(), prefix_cache)


def answer_after_restart(path, prompt_cache, prompt=PROMPTS[-1], **options):
    """Answers one prompt on a newly loaded model. Returns the finished request."""
    with open_engine(path, prompt_cache, **options) as engine:
        (request,) = finish(engine, make_requests(path, [prompt]))
    return request

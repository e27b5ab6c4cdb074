"""Whichever drafter runs, the answers are those of plain decoding."""

from typing import NamedTuple

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.plan import Plan
from ntx_gds.report import Reporter
from ntx_gds.runner.stats import PhaseStats
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.speculative.config import SpeculativeConfig
from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.backends import GPU, half_resident, load, load_with_speculator, random_tokens
from tests.support.strict import assert_greedy
from tests.support.tiny import write_tiny

CONTEXT = 64
GREEDY = SamplerConfig(temperature=0)
SEEDED = SamplerConfig(temperature=0.7, seed=1)
PENALISED = SamplerConfig(temperature=0, repeat_penalty=1.5)
UNFILTERED = SamplerConfig(
    temperature=1.2, top_k=0, top_p=1.0, min_p=0.0, repeat_penalty=0.7, seed=2
)
VARIED = SamplerConfig(
    dry_multiplier=2.0, dry_allowed_length=1, xtc_probability=0.5, xtc_threshold=0.01, seed=3
)


class Prompt(NamedTuple):
    tokens: list
    config: SamplerConfig
    max_tokens: int | None = None
    stops: tuple = ()


class Result(NamedTuple):
    requests: list
    decode: PhaseStats
    plan: Plan


def nine_tenths(model):
    """Returns a VRAM budget in which a self-draft's 4-bit copies fit."""
    return model.head.nbytes + sum(unit.nbytes for unit in model.units) * 9 // 10


def few_units(model):
    """Returns a VRAM budget in which they do not."""
    return model.head.nbytes + 5 * max(unit.nbytes for unit in model.units) // 2


def generate(path, prompts, drafter="none", nodes=None, backend="cpu", context=CONTEXT, **options):
    """Answers the prompts together. `drafter` is a method's name, or a draft model's path."""
    if not isinstance(drafter, str):
        drafter = Decoder(open_gguf(drafter))
    speculative = SpeculativeConfig(drafter, nodes)
    loaded = load_with_speculator(
        path, backend, speculative=speculative, context=context, **options
    )
    with loaded as (runner, speculator):
        tokenizer = load_tokenizer(runner.model.file)
        free_pages = len(runner.pages.free_pages)
        requests = [
            GenerationRequest(tokens, tokenizer, config, context, max_tokens, stops)
            for tokens, config, max_tokens, stops in prompts
        ]
        engine = EngineLoop(runner, speculator, Reporter())
        engine.complete(requests)
        assert len(runner.pages.free_pages) == free_pages
        return Result(requests, engine.decode, runner.plan)


def read_answers(result):
    """Returns each request's tokens, text and finish reason. The text can be read only once."""
    return [
        (request.output_ids, request.read_text(), request.finish_reason)
        for request in result.requests
    ]


@pytest.fixture(scope="module")
def plain(models):
    """Gives prompts, their plain answers and the log-probabilities of those.

    The answers end at a limit, at the end of the context, and at a stop string.
    """
    first = Prompt(random_tokens(5, 0) * 2, GREEDY, max_tokens=30)
    (request,) = generate(models["target"], [first]).requests
    letters = [letter for letter in request.read_text() if letter.isascii()]
    stop = letters[len(letters) // 2]
    prompts = [
        first,
        Prompt(random_tokens(14, 1) * 2, SEEDED, max_tokens=23),
        Prompt(random_tokens(23, 2) * 2, PENALISED, max_tokens=99),
        Prompt([1, 2, 3], UNFILTERED, max_tokens=20),
        Prompt([7] * 9, UNFILTERED, max_tokens=1),
        Prompt(random_tokens(6, 3) * 2, VARIED, max_tokens=8),
        first._replace(stops=(stop,)),
        Prompt([4], GREEDY, max_tokens=0),
    ]
    result = generate(models["target"], prompts)
    assert {request.finish_reason for request in result.requests} == {"stop", "length"}
    return prompts, read_answers(result), [request.logprobs for request in result.requests]


@pytest.mark.parametrize("max_seqs", [1, 3])
@pytest.mark.parametrize(
    ("drafter", "nodes", "vram", "min_tokens_per_pass"),
    [
        ("none", None, None, 1),
        ("lookup", 8, None, 1),
        ("close", 2, None, 1.2),
        ("close", 70, half_resident, 2.5),
        ("close", None, half_resident, 1),
        ("useless", 20, None, 1),
        ("self", 12, nine_tenths, 3),
        ("self", 12, few_units, 1),
    ],
)
def test_any_drafter_gives_the_plain_answers(
    models, plain, max_seqs, drafter, nodes, vram, min_tokens_per_pass
):
    prompts, plain_answers, plain_logprobs = plain
    drafter = models.get(drafter, drafter)
    result = generate(
        models["target"], prompts, drafter, nodes, weight_budget=vram, ram=0, sequences=max_seqs
    )
    assert read_answers(result) == plain_answers
    for request, logprobs in zip(result.requests, plain_logprobs, strict=True):
        assert request.logprobs == pytest.approx(logprobs, abs=5e-3)
    assert result.decode.tokens_per_pass >= min_tokens_per_pass
    assert bool(result.plan.placement.self_draft_bytes) == (vram is nine_tenths)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["close", "self"])
@pytest.mark.parametrize("backend", [GPU])
def test_on_the_gpu_answers_diverge_only_at_near_ties(tmp_path, backend, drafter):
    sizes = {"n_embd": 1024, "heads": 16, "n_ff": 4096, "types": Type.F16}
    target = write_tiny(tmp_path / "target.gguf", layers=8, **sizes)
    if drafter == "close":
        drafter = write_tiny(tmp_path / "close.gguf", layers=7, **sizes)
    prompts = []
    for seed in range(4):
        config = SamplerConfig(temperature=0, repeat_penalty=1 + seed % 2)
        prompts.append(Prompt(random_tokens(9, seed), config, max_tokens=40))

    result = generate(
        target,
        prompts,
        drafter,
        nodes=100,
        backend=backend,
        weight_budget=nine_tenths,
        ram=0,
        sequences=2,
    )

    with load(target, backend, context=CONTEXT) as reference:
        for prompt, request in zip(prompts, result.requests, strict=True):
            stopped_by = request.stop_ids if request.finish_reason == "stop" else ()
            assert stopped_by or len(request.output_ids) == prompt.max_tokens
            assert_greedy(
                reference,
                prompt.tokens,
                request.output_ids,
                request.logprobs,
                repeat_penalty=prompt.config.repeat_penalty,
                stopped_by=stopped_by,
            )
    assert sum(len(request.output_ids) for request in result.requests) > 60
    assert result.decode.tokens_per_pass > 4


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_vocabularies_may_differ_by_padding(tmp_path, padded):
    rows = np.random.default_rng(0).normal(0, 0.1, (320, 256))
    padded_tensors = {"token_embd.weight": rows * 10, "output.weight": rows[::-1]}
    paths = {}
    for role in ("target", "draft"):
        extra = padded_tensors if role == padded else None
        paths[role] = write_tiny(tmp_path / f"{role}.gguf", layers=1, extra=extra)
    last_token = 310 if padded == "target" else 3  # Only a padded model has token 310.
    config = SamplerConfig(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=0)
    prompts = [Prompt([1, 2, last_token], config, max_tokens=40)]

    plain = generate(paths["target"], prompts)
    drafted = generate(paths["target"], prompts, paths["draft"], nodes=64)
    assert read_answers(drafted) == read_answers(plain)


def test_a_full_context_fits_the_plan(models):
    prompts = [Prompt(random_tokens(599), GREEDY), Prompt(random_tokens(590), GREEDY)]
    result = generate(
        models["target"],
        prompts,
        models["close"],
        nodes=256,
        context=600,
        weight_budget=half_resident,
        sequences=2,
    )
    assert [len(request.token_ids) for request in result.requests] == [600, 600]

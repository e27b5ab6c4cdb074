"""Whatever guesses, the answers are those of plain decoding."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.report import Reporter
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.speculative.config import SpeculativeConfig
from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.backends import GPU, half, load, load_drafted, random_tokens
from tests.support.strict import assert_greedy
from tests.support.tiny import write_tiny

CONTEXT = 64
SETTINGS = [
    SamplerConfig(0),
    SamplerConfig(0.7, seed=1),
    SamplerConfig(0, repeat_penalty=1.5),
    SamplerConfig(1.2, 0, 1.0, 0.0, repeat_penalty=0.7, seed=2),
]


def most(model):
    return model.head.nbytes + sum(unit.nbytes for unit in model.units) * 9 // 10


def least(model):
    return model.head.nbytes + 5 * max(unit.nbytes for unit in model.units) // 2


def answer(path, requests, drafter="none", nodes=None, backend="cpu", context=CONTEXT, **options):
    """A request is a prompt, settings, a limit and stop strings."""
    speculative = SpeculativeConfig(
        drafter if isinstance(drafter, str) else Decoder(open_gguf(drafter)), nodes
    )
    with load_drafted(path, backend, speculative=speculative, context=context, **options) as (
        runner,
        speculator,
    ):
        tokenizer, pages = load_tokenizer(runner.model.file), len(runner.pages.free)
        answers = [
            GenerationRequest(prompt, tokenizer, settings, context, *rest)
            for prompt, settings, *rest in requests
        ]
        engine = EngineLoop(runner, speculator, Reporter())
        engine.complete(answers)
        assert len(runner.pages.free) == pages
        return answers, engine.decode, runner.plan


def outcome(answers):
    return [(each.output_ids, each.read(), each.finish_reason) for each in answers]


@pytest.fixture(scope="module")
def plain(models):
    """Answers that end at a limit, at the end of the context, and at a stop string."""
    requests = [
        (random_tokens(5 + 9 * n, n) * 2, s, limit)
        for n, (s, limit) in enumerate(zip(SETTINGS, [30, 23, 99], strict=False))
    ]
    requests += [([1, 2, 3], SETTINGS[3], 20), ([7] * 9, SETTINGS[3], 1), ([4], SETTINGS[0], 0)]
    letters = [c for c in answer(models["target"], requests[:1])[0][0].read() if c.isascii()]
    requests[-1:-1] = [(*requests[0], [letters[len(letters) // 2]])]
    answers, _, _ = answer(models["target"], requests)
    assert {each.finish_reason for each in answers} == {"stop", "length"}
    return requests, outcome(answers), [each.logprobs for each in answers]


@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize(
    ("drafter", "nodes", "room", "least_per_pass"),
    [
        ("none", None, None, 1),
        ("lookup", 8, None, 1),
        ("close", 2, None, 1.2),
        ("close", 70, half, 2.5),
        ("close", None, half, 1),
        ("useless", 20, None, 1),
        ("self", 12, most, 3),
        ("self", 12, least, 1),
    ],
)
def test_any_drafter_gives_the_plain_answers(
    models, plain, sequences, drafter, nodes, room, least_per_pass
):
    requests, expected, logprobs = plain
    answers, meter, plan = answer(
        models["target"],
        requests,
        models.get(drafter, drafter),
        nodes,
        room=room,
        ram=0,
        sequences=sequences,
    )
    assert outcome(answers) == expected
    assert [each.logprobs for each in answers] == [
        pytest.approx(each, abs=5e-3) for each in logprobs
    ]
    assert meter.tokens_per_pass >= least_per_pass
    assert bool(plan.placement.copy_bytes) == (room is most)


@pytest.mark.parametrize("drafter", ["close", "self"])
@pytest.mark.parametrize("backend", [GPU])
def test_on_the_gpu_answers_part_only_at_near_ties(tmp_path, backend, drafter):
    sizes = {"n_embd": 1024, "heads": 16, "n_ff": 4096, "types": Type.F16}
    target, close = (
        write_tiny(tmp_path / f"{layers}.gguf", layers=layers, **sizes) for layers in (8, 7)
    )
    requests = [
        (random_tokens(9, n), replace(SETTINGS[0], repeat_penalty=1 + n % 2), 40) for n in range(4)
    ]
    drafter = close if drafter == "close" else drafter
    found, meter, _ = answer(target, requests, drafter, 100, backend, room=most, ram=0, sequences=2)
    with load(target, backend, context=CONTEXT) as reference:
        for (prompt, settings, limit), ours in zip(requests, found, strict=True):
            stopped_by = ours.stop_ids if ours.finish_reason == "stop" else ()
            assert stopped_by or len(ours.output_ids) == limit
            penalty = settings.repeat_penalty
            assert_greedy(
                reference,
                prompt,
                ours.output_ids,
                ours.logprobs,
                repeat_penalty=penalty,
                stopped_by=stopped_by,
            )
    assert sum(len(ours.output_ids) for ours in found) > 60 and meter.tokens_per_pass > 4


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_vocabularies_may_differ_by_padding(tmp_path, padded):
    rows = np.random.default_rng(0).normal(0, 0.1, (320, 256))
    extra = {"token_embd.weight": rows * 10, "output.weight": rows[::-1]}
    paths = {
        n: write_tiny(tmp_path / f"{n}.gguf", layers=1, extra=extra if n == padded else None)
        for n in ("target", "draft")
    }
    requests = [
        ([1, 2, 310 if padded == "target" else 3], SamplerConfig(1.0, 0, 1.0, 0.0, seed=0), 40)
    ]
    expected = outcome(answer(paths["target"], requests)[0])
    assert outcome(answer(paths["target"], requests, paths["draft"], 64)[0]) == expected


def test_a_full_context_fits_the_plan(models):
    requests = [(random_tokens(599), SETTINGS[0]), (random_tokens(590), SETTINGS[0])]
    answers, _, _ = answer(
        models["target"], requests, models["close"], 256, context=600, room=half, sequences=2
    )
    assert [len(each.token_ids) for each in answers] == [600, 600]

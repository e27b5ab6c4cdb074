"""This module makes the engine's requests from a prompt and the neutral options."""

from collections.abc import Sequence
from dataclasses import replace

from ntx_gds.chat.reasoning import ReasoningBudget
from ntx_gds.protocol.request import AnswerOptions
from ntx_gds.protocol.validation.logit_bias import biases_by_token
from ntx_gds.sampling.grammar import GrammarMatcher
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.tokenizer.context_limit import ContextLimit
from ntx_gds.tokenizer.detokenizer import Detokenizer, TextStreamFactory
from ntx_gds.tokenizer.tokenizer import Tokenizer

_NUM_SEEDS = 1 << 64


def make_generations(
    prompt_ids: Sequence[int],
    options: AnswerOptions,
    tokenizer: Tokenizer,
    limit: ContextLimit,
    matcher: GrammarMatcher | None,
    stream: TextStreamFactory = Detokenizer,
    reasoning_budget: ReasoningBudget | None = None,
) -> list[GenerationRequest]:
    """Returns a generation for each of a prompt's `n` answers."""
    logit_bias = biases_by_token(options.sampling.get("logit_bias", ()), tokenizer)
    options = replace(options, sampling={**options.sampling, "logit_bias": logit_bias})
    return [
        GenerationRequest(
            prompt_ids,
            tokenizer,
            _sampler_config(options, index),
            context=limit.context_for(len(prompt_ids)),
            max_tokens=options.max_tokens,
            stops=options.stops or (),
            top_logprobs=options.top_logprobs,
            score_prompt=options.score_prompt,
            always_prefill=True,
            constraint=matcher.fresh() if matcher else None,
            ignore_eos=options.ignore_eos,
            reasoning_budget=reasoning_budget,
            stream=stream,
        )
        for index in range(options.n)
    ]


def _sampler_config(options: AnswerOptions, index: int) -> SamplerConfig:
    """Returns the sampling settings for one of a prompt's `n` answers.

    The first answer has the seed as given. The index goes above the seed's 64 bits, so no two
    pairs of seed and index give the same random stream.
    """
    settings = dict(options.sampling)
    if settings.get("seed") is not None:
        settings["seed"] = settings["seed"] % _NUM_SEEDS + index * _NUM_SEEDS
    return SamplerConfig(**settings)

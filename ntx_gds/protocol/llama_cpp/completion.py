"""This module holds the adapters for llama-server's /completion and /infill."""

from collections.abc import Sequence
from dataclasses import asdict

from ntx_gds.protocol.answers.generations import make_generations
from ntx_gds.protocol.defaults import RequestDefaults
from ntx_gds.protocol.endpoint import Endpoint
from ntx_gds.protocol.errors import refuse_fields
from ntx_gds.protocol.formatting.token_text import spell_text
from ntx_gds.protocol.llama_cpp.completion_request import (
    UNSUPPORTED_FIELDS,
    CompletionBody,
    InfillBody,
    NativeBody,
)
from ntx_gds.protocol.llama_cpp.completion_response import NativeAnswer, NativeResponse
from ntx_gds.protocol.llama_cpp.line_limits import LineLimitedText
from ntx_gds.protocol.prompt.encoder import PromptEncoder
from ntx_gds.protocol.prompt.fill_in_middle import FimFormat, FittedPrompt, Snippet
from ntx_gds.protocol.request import AnswerOptions, Json
from ntx_gds.protocol.served_model import ServedModel
from ntx_gds.protocol.validation.raw_prompt_fields import check_num_choices
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.tokenizer.tokenizer import Tokenizer

_MS_PER_S = 1000
# /infill keeps room for the answer's limit, but no more than this share of the context.
_MAX_ANSWER_SHARE = 1 / 4


class _NativeEndpoint(Endpoint):
    """Holds what the two routes share, which is all but the making of their prompts."""

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._tokenizer = model.tokenizer

    def _respond(
        self,
        fields: NativeBody,
        options: AnswerOptions,
        encoder: PromptEncoder,
        prompts: Sequence[FittedPrompt],
    ) -> NativeResponse:
        texts: list[LineLimitedText] = []

        def make_text(tokenizer: Tokenizer, stops: Sequence[str]) -> LineLimitedText:
            max_seconds = fields.t_max_predict_ms / _MS_PER_S
            texts.append(LineLimitedText(tokenizer, stops, fields.n_indent, max_seconds))
            return texts[-1]

        matcher = self._model.compile_raw_grammar(options)
        answers: list[NativeAnswer] = []
        for prompt in prompts:
            about_request = self._describe(prompt, options)
            for generation in make_generations(
                prompt.token_ids, options, self._tokenizer, encoder.limit, matcher, make_text
            ):
                index = len(answers)
                answer = NativeAnswer(
                    index, generation, texts[index], self._tokenizer, fields, about_request
                )
                answers.append(answer)
        return NativeResponse(answers, stream=fields.stream)

    def _describe(self, prompt: FittedPrompt, options: AnswerOptions) -> Json:
        settings = asdict(SamplerConfig()) | dict(options.sampling)
        del settings["logit_bias"]  # It may hold minus infinity, which JSON lacks.
        settings |= {
            "n_ctx": self._model.limit.context,
            "n_predict": -1 if options.max_tokens is None else options.max_tokens,
            "n_probs": options.top_logprobs,
            "stop": list(options.stops or ()),
        }
        return {
            "model": self._model.name,
            "prompt": spell_text(self._tokenizer, prompt.token_ids),
            "generation_settings": settings,
            "truncated": prompt.is_truncated,
        }


class NativeCompletionEndpoint(_NativeEndpoint):
    """Continues raw prompts, in which special tokens are parsed."""

    def accept(self, body: object, defaults: RequestDefaults) -> NativeResponse:
        refuse_fields(body, UNSUPPORTED_FIELDS)
        fields = CompletionBody.parse(body)
        check_num_choices(len(fields.prompt), fields.n_cmpl)
        options = defaults.fill_options(fields.answer_options())
        encoder = self._model.encoder(options)
        prompts = [
            FittedPrompt(self._encode(parts, encoder), is_truncated=False)
            for parts in fields.prompt
        ]
        return self._respond(fields, options, encoder, prompts)

    def _encode(self, parts: list[str | int], encoder: PromptEncoder) -> list[int]:
        """Tokenizes a mix of texts and token ids. Only a text at the very start gets BOS."""
        limit = encoder.limit
        token_ids: list[int] = []
        with encoder.refusing_long_prompts("prompt"):
            limit.check_at_least(len(parts))
            for index, part in enumerate(parts):
                if isinstance(part, int):
                    token_ids.append(part)
                elif index == 0:
                    token_ids += self._tokenizer.encode_prompt(part, limit=limit)
                else:
                    token_ids += self._tokenizer.encode(part, add_bos=False, limit=limit)
                limit.check_at_least(len(token_ids))
        return encoder.encode_completion(token_ids)


class InfillEndpoint(_NativeEndpoint):
    """Writes the text at an editor's cursor. What does not fit in the context is left out."""

    def accept(self, body: object, defaults: RequestDefaults) -> NativeResponse:
        refuse_fields(body, UNSUPPORTED_FIELDS)
        fields = InfillBody.parse(body)
        fim = FimFormat(self._tokenizer, param="input_suffix")
        options = defaults.fill_options(fields.answer_options())
        encoder = self._model.encoder(options)

        context = encoder.limit.context
        answer_tokens = int(context * _MAX_ANSWER_SHARE)
        if options.max_tokens is not None:
            answer_tokens = min(answer_tokens, options.max_tokens)
        prompt = fim.fit(
            prefix_parts=[fields.input_prefix, fields.prompt],
            suffix=fields.input_suffix,
            snippets=[Snippet(extra.filename, extra.text) for extra in fields.input_extra],
            max_tokens=context - max(answer_tokens, 1),
        )
        with encoder.refusing_long_prompts("input_prefix"):
            encoder.limit.check(len(prompt.token_ids))  # A tiny context may not hold the markers.
        return self._respond(fields, options, encoder, [prompt])

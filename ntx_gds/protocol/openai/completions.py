"""This module is the adapter for /v1/completions."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ntx_gds.protocol.answers.generations import make_generations
from ntx_gds.protocol.defaults import RequestDefaults
from ntx_gds.protocol.endpoint import Endpoint
from ntx_gds.protocol.errors import RequestError, unsupported_error
from ntx_gds.protocol.formatting.token_text import text_offsets
from ntx_gds.protocol.openai.choices_response import COMPLETION_OBJECTS, ChoicesResponse
from ntx_gds.protocol.openai.completion_choice import CompletionChoice, Echo
from ntx_gds.protocol.openai.logprobs import LogprobsFormatter
from ntx_gds.protocol.openai.request import ChoicesBody
from ntx_gds.protocol.openai.unsupported import CHAT_ONLY_FIELDS, refuse_unsupported_fields
from ntx_gds.protocol.prompt.encoder import PromptEncoder
from ntx_gds.protocol.prompt.fill_in_middle import FimFormat
from ntx_gds.protocol.request import AnswerOptions
from ntx_gds.protocol.served_model import ServedModel
from ntx_gds.protocol.validation.fields import Count
from ntx_gds.protocol.validation.raw_prompt_fields import RawPromptFields, check_num_choices

# One response lists at most so many log-probabilities of prompts, alternatives included.
MAX_PROMPT_LOGPROBS = 1 << 20


def _normalize_prompts(value: Any) -> Any:
    """Turns each form of `prompt` into a list of prompts."""
    is_list = isinstance(value, list)
    is_token_ids = is_list and len(value) > 0 and isinstance(value[0], int)
    prompts = value if is_list and not is_token_ids else [value]
    if not all(_is_prompt(prompt) for prompt in prompts):
        raise ValueError("it must be a string, a list of token ids, or a list of either")
    return prompts


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(token) is int for token in value)  # `isinstance` would accept a bool.
    return isinstance(value, str)


class CompletionBody(RawPromptFields, ChoicesBody):
    """Holds a request to /v1/completions. Each item of `prompt` is a text or a list of ids."""

    prompt: Annotated[list[Any], Field(min_length=1), BeforeValidator(_normalize_prompts)]
    suffix: str = ""
    echo: bool = False
    best_of: Count | None = None

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None or self.n_probs > 0

    def answer_options(self) -> AnswerOptions:
        return replace(super().answer_options(), score_prompt=self.echo and self.wants_logprobs)


class CompletionsEndpoint(Endpoint):
    """Answers OpenAI's completion requests. No chat template is involved."""

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._tokenizer = model.tokenizer

    def accept(self, body: object, defaults: RequestDefaults) -> ChoicesResponse:
        """The response has the `n` choices of the first prompt, then those of the next."""
        refuse_unsupported_fields(body, "/v1/chat/completions", CHAT_ONLY_FIELDS)
        fields = CompletionBody.parse(body)
        _check_request(fields)
        options = defaults.fill_options(fields.answer_options())
        encoder = self._model.encoder(options)
        if fields.suffix:
            encoded_prompts = self._encode_with_suffix(fields, encoder)
        else:
            encoded_prompts = encoder.encode_completions(fields.prompt)
        if options.score_prompt:
            _check_num_logprobs(encoded_prompts, options)
        matcher = self._model.compile_raw_grammar(options)

        choices: list[CompletionChoice] = []
        for prompt, prompt_ids in zip(fields.prompt, encoded_prompts, strict=True):
            prompt_text = self._prompt_text(prompt)
            echo = Echo(prompt_text) if fields.echo else Echo()
            if options.score_prompt:
                echo = Echo(prompt_text, text_offsets(prompt_text, prompt_ids, self._tokenizer))
            for generation in make_generations(
                prompt_ids, options, self._tokenizer, encoder.limit, matcher
            ):
                logprobs = None
                if fields.wants_logprobs:
                    # Harnesses drop the last entry as the sampled token, so it must be there.
                    logprobs = LogprobsFormatter(
                        generation,
                        self._tokenizer,
                        len(prompt_text),
                        lists_end_of_turn=options.score_prompt,
                    )
                choice = CompletionChoice(
                    len(choices), generation, logprobs, echo, with_entries=fields.n_probs > 0
                )
                choices.append(choice)
        return ChoicesResponse(fields, COMPLETION_OBJECTS, self._model.name, choices)

    def _encode_with_suffix(
        self, fields: CompletionBody, encoder: PromptEncoder
    ) -> list[list[int]]:
        """Returns the prompts that ask for the text between each of `prompt` and the suffix."""
        fim = FimFormat(self._tokenizer, param="suffix")
        with encoder.refusing_long_prompts("suffix"):
            suffix_ids = fim.encode(fields.suffix, encoder.limit)
        encoded_prompts = []
        for prompt in fields.prompt:
            prefix_ids = prompt
            if isinstance(prompt, str):
                with encoder.refusing_long_prompts("prompt"):
                    prefix_ids = fim.encode(prompt, encoder.limit)
            encoded_prompts.append(encoder.encode_completion(fim.frame(prefix_ids, suffix_ids)))
        return encoded_prompts

    def _prompt_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        data = b"".join(map(self._tokenizer.piece, prompt))
        return data.decode(errors="replace")


def _check_request(request: CompletionBody) -> None:
    check_num_choices(len(request.prompt), request.n)
    if request.best_of not in (None, request.n):
        raise unsupported_error("best_of", "Use n with logprobs, and choose among the answers.")
    if request.echo and request.suffix:
        raise unsupported_error("echo", "Remove one of them.", where=" with suffix")


def _check_num_logprobs(prompts: list[list[int]], options: AnswerOptions) -> None:
    num_logprobs = sum(map(len, prompts)) * options.n * (1 + options.top_logprobs)
    if num_logprobs > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"The request asks for {num_logprobs:,} log-probabilities of its prompts, and the "
            f"limit is {MAX_PROMPT_LOGPROBS:,}. Send fewer prompts at once, or lower logprobs.",
            param="logprobs",
        )

"""This module is the adapter for /v1/completions."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ntx_gds.protocol.answer_grammar import AnswerGrammars
from ntx_gds.protocol.defaults import RequestDefaults
from ntx_gds.protocol.endpoint import Endpoint
from ntx_gds.protocol.errors import RequestError, unsupported_error
from ntx_gds.protocol.fields import Count, NumTopLogprobs
from ntx_gds.protocol.generations import make_generations
from ntx_gds.protocol.openai.choices import Choice
from ntx_gds.protocol.openai.choices_response import COMPLETION_OBJECTS, ChoicesResponse
from ntx_gds.protocol.openai.logprobs import LogprobsFormatter
from ntx_gds.protocol.openai.request import ChoicesBody
from ntx_gds.protocol.openai.unsupported import CHAT_ONLY_FIELDS, refuse_unsupported_fields
from ntx_gds.protocol.request import MAX_CHOICES, AnswerOptions, Json
from ntx_gds.protocol.served_model import ServedModel
from ntx_gds.sampling.grammar import GrammarCompiler
from ntx_gds.sampling.request import GenerationRequest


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


class CompletionBody(ChoicesBody):
    """Holds a request to /v1/completions. Each item of `prompt` is a text or a list of ids."""

    prompt: Annotated[list[Any], Field(min_length=1), BeforeValidator(_normalize_prompts)]
    logprobs: NumTopLogprobs | None = None
    echo: bool = False
    best_of: Count | None = None

    def answer_options(self) -> AnswerOptions:
        return replace(super().answer_options(), top_logprobs=self.logprobs or 0)


class CompletionsEndpoint(Endpoint):
    """Answers OpenAI's completion requests. No chat template is involved."""

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._tokenizer = model.tokenizer
        self._grammars = AnswerGrammars(GrammarCompiler(model.tokenizer))

    def accept(self, body: object, defaults: RequestDefaults) -> ChoicesResponse:
        """The response has the `n` choices of the first prompt, then those of the next."""
        refuse_unsupported_fields(body, "/v1/chat/completions", CHAT_ONLY_FIELDS)
        fields = CompletionBody.parse(body)
        _check_request(fields)
        options = defaults.fill_options(fields.answer_options())
        encoder = self._model.encoder(options)
        encoded_prompts = encoder.encode_completions(fields.prompt)
        matcher = self._grammars.compile("none", options, tools=None)

        choices: list[CompletionChoice] = []
        for prompt, prompt_ids in zip(fields.prompt, encoded_prompts, strict=True):
            prompt_text = self._prompt_text(prompt)
            echo = prompt_text if fields.echo else ""
            for generation in make_generations(
                prompt_ids, options, self._tokenizer, encoder.limit, matcher
            ):
                logprobs = None
                if fields.logprobs is not None:
                    logprobs = LogprobsFormatter(generation, self._tokenizer, len(prompt_text))
                choices.append(CompletionChoice(len(choices), generation, logprobs, echo))
        return ChoicesResponse(fields, COMPLETION_OBJECTS, self._model.name, choices)

    def _prompt_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        data = b"".join(map(self._tokenizer.piece, prompt))
        return data.decode(errors="replace")


def _check_request(request: CompletionBody) -> None:
    num_choices = len(request.prompt) * request.n
    if num_choices > MAX_CHOICES:
        raise RequestError(
            f"The request asks for {num_choices} choices, and the limit is {MAX_CHOICES}. "
            "Split it.",
            param="prompt",
        )
    if request.best_of not in (None, request.n):
        raise unsupported_error("best_of", "Use n with logprobs, and choose among the answers.")
    if request.echo and request.logprobs is not None:
        raise unsupported_error("echo", "Remove one of them.", where=" with logprobs")


class CompletionChoice(Choice):
    """Formats a choice of /v1/completions. Its text starts with `echo`."""

    def __init__(
        self,
        index: int,
        generation: GenerationRequest,
        logprobs: LogprobsFormatter | None,
        echo: str,
    ) -> None:
        super().__init__(index, generation, logprobs)
        self._unsent_echo = echo
        self._text = ""

    def _make_stream_entries(self) -> list[Json]:
        text = self._unsent_echo + self.generation.read_text()
        self._unsent_echo = ""
        self._text += text
        logprobs = None
        if self._logprobs:
            logprobs = self._record_logprobs(self._logprobs.next_for_completion())
        finish_reason = self.generation.finish_reason if self._finished else None
        if text or logprobs or finish_reason:
            return [self._entry("text", text, logprobs, finish_reason)]
        return []

    def _make_whole_entry(self) -> Json:
        logprobs = self._all_logprobs or None
        return self._entry("text", self._text, logprobs, self.generation.finish_reason)

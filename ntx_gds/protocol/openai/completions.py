"""The choices of a plain completion request."""

from ntx_gds.protocol.answer_grammar import AnswerGrammars
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.choices import CompletionChoice
from ntx_gds.protocol.openai.logprobs import Logprobs
from ntx_gds.protocol.openai.request import MAX_CHOICES, CompletionRequest
from ntx_gds.protocol.openai.unsupported import unsupported
from ntx_gds.protocol.prompts import Prompts
from ntx_gds.sampling.grammar import Grammars
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.tokenizer.tokenizer import Tokenizer


class Completions:
    def __init__(self, tokenizer: Tokenizer, prompts: Prompts) -> None:
        self._tokenizer, self._prompts = tokenizer, prompts
        self._grammars = AnswerGrammars(Grammars(tokenizer))

    def choices(self, request: CompletionRequest) -> list[CompletionChoice]:
        """The n choices of the first prompt, then those of the next."""
        _check(request)
        prompts = [self._prompts.completion(prompt) for prompt in request.prompt]
        texts = [self._text(prompt) for prompt in request.prompt]
        new_constraint = self._grammars.prepare("none", request.answer_schema(), None)

        def choice(index: int) -> CompletionChoice:
            which, number = divmod(index, request.n)
            generation = GenerationRequest(
                prompts[which],
                self._tokenizer,
                request.sampling(number),
                self._prompts.context,
                request.max_tokens,
                request.stops(),
                top_logprobs=request.logprobs or 0,
                constraint=new_constraint(),
            )
            logprobs = (
                None
                if request.logprobs is None
                else Logprobs(generation, self._tokenizer, len(texts[which]))
            )
            return CompletionChoice(
                index, generation, logprobs, texts[which] if request.echo else ""
            )

        return [choice(index) for index in range(len(prompts) * request.n)]

    def _text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return b"".join(map(self._tokenizer.piece, prompt)).decode(errors="replace")


def _check(request: CompletionRequest) -> None:
    if (count := len(request.prompt) * request.n) > MAX_CHOICES:
        raise RequestError(
            f"The request asks for {count} choices, and the limit is {MAX_CHOICES}. Split it.",
            param="prompt",
        )
    if request.best_of not in (None, request.n):
        raise unsupported("best_of", "Use n with logprobs, and choose among the answers.")
    if request.echo and request.logprobs is not None:
        raise unsupported("echo", "Remove one of them.", " with logprobs")

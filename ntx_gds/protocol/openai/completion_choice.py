"""This module formats one choice of /v1/completions."""

from typing import NamedTuple

from ntx_gds.protocol.openai.choices import Choice
from ntx_gds.protocol.openai.logprobs import LogprobsFormatter
from ntx_gds.protocol.request import Json
from ntx_gds.sampling.request import GenerationRequest


class Echo(NamedTuple):
    """Holds the text that starts a choice, and the offsets of its tokens if those are scored."""

    text: str = ""
    text_offsets: list[int] | None = None


class CompletionChoice(Choice):
    """Formats a choice. With `with_entries`, its logprobs also have llama-server's `content`."""

    def __init__(
        self,
        index: int,
        generation: GenerationRequest,
        logprobs: LogprobsFormatter | None,
        echo: Echo,
        *,
        with_entries: bool,
    ) -> None:
        super().__init__(index, generation, logprobs)
        self._unsent_echo = echo
        self._with_entries = with_entries
        self._text = ""

    def _make_stream_entries(self) -> list[Json]:
        echo = self._unsent_echo
        has_prefilled = self._finished or self.generation.output_ids
        if echo.text_offsets and not has_prefilled:  # The text waits for its scores.
            return []
        self._unsent_echo = Echo()

        text = echo.text + self.generation.read_text()
        self._text += text
        logprobs = None
        if self._logprobs:
            logprobs = self._record_logprobs(self._new_logprobs(self._logprobs, echo))
        finish_reason = self.generation.finish_reason if self._finished else None
        if text or logprobs or finish_reason:
            return [self._entry("text", text, logprobs, finish_reason)]
        return []

    def _make_whole_entry(self) -> Json:
        logprobs = self._all_logprobs or None
        return self._entry("text", self._text, logprobs, self.generation.finish_reason)

    def _new_logprobs(self, formatter: LogprobsFormatter, echo: Echo) -> Json:
        new_tokens = formatter.take_new_tokens()
        logprobs = formatter.answer_columns(new_tokens)
        if echo.text_offsets:
            for key, column in formatter.prompt_columns(echo.text_offsets).items():
                logprobs[key] = column + logprobs[key]
        if self._with_entries:
            logprobs["content"] = formatter.as_entries(new_tokens, with_ids=True)
        return logprobs

"""These pydantic fields belong to the routes that take a prompt with no chat template."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.request import MAX_CHOICES, AnswerOptions
from ntx_gds.protocol.validation.fields import NumTopLogprobs
from ntx_gds.protocol.validation.sampling_fields import SamplingFields


class RawPromptFields(SamplingFields):
    """Adds the number of alternatives for each token, under OpenAI's name and llama.cpp's."""

    max_tokens: Annotated[int, Field(ge=0)] | None = None  # With 0, a prompt is scored or cached.
    logprobs: NumTopLogprobs | None = None
    n_probs: NumTopLogprobs = 0

    def answer_options(self) -> AnswerOptions:
        return replace(super().answer_options(), top_logprobs=self.n_probs or self.logprobs or 0)


def check_num_choices(num_prompts: int, n: int) -> None:
    """Refuses a request that asks for too many answers in all."""
    num_choices = num_prompts * n
    if num_choices > MAX_CHOICES:
        raise RequestError(
            f"The request asks for {num_choices} choices, and the limit is {MAX_CHOICES}. "
            "Split it.",
            param="prompt",
        )

"""This module builds the response of a chat or completion request, which is a list of choices."""

import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

from ntx_gds.protocol.formatting.timings import timings
from ntx_gds.protocol.openai.choices import Choice
from ntx_gds.protocol.openai.request import ChoicesBody
from ntx_gds.protocol.request import Json
from ntx_gds.protocol.response import ResponseBuilder

_RESPONSE_ID_BYTES = 12


class ObjectNames(NamedTuple):
    """Holds what a route calls its responses."""

    id_prefix: str
    response: str
    chunk: str


CHAT_OBJECTS = ObjectNames("chatcmpl", "chat.completion", "chat.completion.chunk")
COMPLETION_OBJECTS = ObjectNames("cmpl", "text_completion", "text_completion")


class ChoicesResponse(ResponseBuilder):
    """Wraps the entries of a request's choices in a response, or in a stream's chunks.

    The response, or the last chunk, has the `timings` of the first choice.
    """

    stream_end = b"data: [DONE]\n\n"

    def __init__(
        self, body: ChoicesBody, names: ObjectNames, model_name: str, choices: Sequence[Choice]
    ) -> None:
        super().__init__([choice.generation for choice in choices], stream=body.stream)
        self._choices = choices
        self._choices_per_prompt = body.n
        self._include_usage = body.stream_options.include_usage
        self._stream_ended = False
        self._response_fields: Json = {
            "id": f"{names.id_prefix}-{secrets.token_hex(_RESPONSE_ID_BYTES)}",
            "object": names.response,
            "created": int(time.time()),
            "model": model_name,
        }
        self._chunk_fields = self._response_fields | {"object": names.chunk}

    @property
    def json_cut_short(self) -> bool:
        return any(choice.is_json_cut_short() for choice in self._choices)

    def _make_chunks(self) -> list[Json]:
        chunks = []
        for choice in self._choices:
            for entry in choice.stream_entries():
                chunks.append(self._make_chunk([entry]))
        if self.finished and not self._stream_ended:
            self._stream_ended = True
            if self._include_usage:
                chunks.append(self._make_chunk([], self._usage()))
            if chunks:
                chunks[-1]["timings"] = timings(self.generations[0])
        return chunks

    def _make_whole_response(self) -> Json:
        return self._response_fields | {
            "choices": [choice.whole_entry() for choice in self._choices],
            "usage": self._usage(),
            "timings": timings(self.generations[0]),
        }

    def _make_chunk(self, entries: list[Json], usage: Json | None = None) -> Json:
        chunk = self._chunk_fields | {"choices": entries}
        if self._include_usage:
            chunk["usage"] = usage
        return chunk

    def _usage(self) -> Json:
        """Counts the tokens. A prompt counts once, however many choices it has."""
        first_of_each_prompt = self.generations[:: self._choices_per_prompt]
        prompt_tokens = sum(generation.prompt_tokens for generation in first_of_each_prompt)
        cached_tokens = sum(generation.cached_tokens for generation in first_of_each_prompt)
        completion_tokens = sum(len(generation.output_ids) for generation in self.generations)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

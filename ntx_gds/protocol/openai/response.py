"""This module builds the response to an accepted request, either whole or as a stream's chunks."""

import secrets
import time
from collections.abc import Sequence

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.choices import Choice, Json
from ntx_gds.protocol.openai.request import ChatRequest, Request

_RESPONSE_ID_BYTES = 12


class ResponseBuilder:
    """Holds a request's generations, one for each choice, and builds the response from them.

    The caller adds `generations` to an engine. Use the builder between passes, never during one.
    Building raises a RequestError with status 500 if any generation has failed.
    """

    def __init__(self, request: Request, model_name: str, choices: Sequence[Choice]) -> None:
        self.generations = [choice.generation for choice in choices]
        self.stream = request.stream
        self._choices = choices
        self._choices_per_prompt = request.n
        options = request.stream_options
        self._include_usage = options is not None and options.include_usage
        self._usage_sent = False

        if isinstance(request, ChatRequest):
            id_prefix = "chatcmpl"
            response_object = "chat.completion"
            chunk_object = "chat.completion.chunk"
        else:
            id_prefix = "cmpl"
            response_object = "text_completion"
            chunk_object = "text_completion"
        self._response_fields: Json = {
            "id": f"{id_prefix}-{secrets.token_hex(_RESPONSE_ID_BYTES)}",
            "object": response_object,
            "created": int(time.time()),
            "model": model_name,
        }
        self._chunk_fields = self._response_fields | {"object": chunk_object}

    @property
    def finished(self) -> bool:
        """Tells whether every generation has finished."""
        return not any(generation.remaining_tokens for generation in self.generations)

    @property
    def json_cut_short(self) -> bool:
        """Tells whether any choice's JSON or tool call is not whole. Read it after the response."""
        return any(choice.is_json_cut_short() for choice in self._choices)

    def chunks(self) -> list[Json]:
        """Returns the stream's chunks that are new since the last call, without SSE's `[DONE]`."""
        self._raise_if_failed()
        chunks = []
        for choice in self._choices:
            for entry in choice.stream_entries():
                chunks.append(self._make_chunk([entry]))
        if self._include_usage and not self._usage_sent and self.finished:
            chunks.append(self._make_chunk([], self._usage()))
            self._usage_sent = True
        return chunks

    def whole_response(self) -> Json:
        """Returns the whole response. Call it once every generation has finished."""
        self._raise_if_failed()
        entries = [choice.whole_entry() for choice in self._choices]
        return self._response_fields | {"choices": entries, "usage": self._usage()}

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

    def _raise_if_failed(self) -> None:
        for generation in self.generations:
            if generation.error:
                raise RequestError(str(generation.error), status=500)

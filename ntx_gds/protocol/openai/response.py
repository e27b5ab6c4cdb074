"""An accepted request: the generations that answer it, and the response that they make."""

import secrets
import time
from collections.abc import Sequence

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.choices import Choice, Json
from ntx_gds.protocol.openai.request import ChatRequest, Request


class ResponseBuilder:
    """Read it between a scheduler's steps, never during one."""

    def __init__(self, request: Request, model_name: str, choices: Sequence[Choice]) -> None:
        self.generations = [choice.generation for choice in choices]
        self.stream = request.stream
        self._choices, self._choices_per_prompt = choices, request.n
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._closed = False
        chat = isinstance(request, ChatRequest)
        self._chunk_object = "chat.completion.chunk" if chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    @property
    def ended(self) -> bool:
        return not any(generation.remaining_tokens for generation in self.generations)

    def chunks(self) -> list[Json]:
        """The payloads that are new since the last call. `[DONE]` is not among them."""
        self._check()
        chunks = [self._chunk([part]) for choice in self._choices for part in choice.parts()]
        if self._streams_usage and self.ended and not self._closed:
            chunks.append(self._chunk([], self._usage()))
        self._closed = self.ended
        return chunks

    def response(self) -> Json:
        self._check()
        return self._head | {
            "choices": [choice.whole() for choice in self._choices],
            "usage": self._usage(),
        }

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> Json:
        chunk = self._head | {"object": self._chunk_object, "choices": choices}
        return chunk | {"usage": usage} if self._streams_usage else chunk

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self.generations[:: self._choices_per_prompt]
        prompt = sum(generation.prompt_tokens for generation in firsts)
        completion = sum(len(generation.output_ids) for generation in self.generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(generation.cached_tokens for generation in firsts)
            },
        }

    def _check(self) -> None:
        for generation in self.generations:
            if generation.error:
                raise RequestError(str(generation.error), 500)

"""This module builds a response of /v1/responses, whole or as a stream of named events."""

import secrets
import time
from collections.abc import Callable
from itertools import count

from ntx_gds.protocol.answers.chat_answer import ChatAnswer
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.events import Event, Part, PartGrew, PartStarted
from ntx_gds.protocol.formatting.sse import encode_named_event
from ntx_gds.protocol.formatting.timings import timings
from ntx_gds.protocol.request import Json
from ntx_gds.protocol.response import ResponseBuilder
from ntx_gds.protocol.responses.logprobs import TextLogprobs
from ntx_gds.protocol.responses.output_items import (
    CALL_OUTPUTS,
    MessageOutput,
    OutputItem,
    ReasoningOutput,
)
from ntx_gds.protocol.responses.request import ResponsesBody
from ntx_gds.protocol.responses.tools import Toolbox

_RESPONSE_ID_BYTES = 24  # Whoever knows an id can read the stored response.


class ItemsResponse(ResponseBuilder):
    """Builds a response whose output is a list of items, one for each part of the answer.

    A call that is not whole gets no `done` event and is left out of the final output, since clients
    run what they find there, whatever its status.

    `on_finished` gets the final response before any client can.
    """

    def __init__(
        self,
        body: ResponsesBody,
        toolbox: Toolbox,
        answer: ChatAnswer,
        model_name: str,
        on_finished: Callable[[Json], None] | None,
    ) -> None:
        super().__init__([answer.generation], stream=body.stream)
        self._toolbox = toolbox
        self._answer = answer
        self._on_finished = on_finished
        self._streams_summary = body.wants_summary
        self._encrypts_reasoning = body.wants_encrypted_reasoning
        self._logprobs = TextLogprobs(answer) if body.wants_logprobs else None
        self._fields: Json = {
            "id": f"resp_{secrets.token_hex(_RESPONSE_ID_BYTES)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **body.echo(),
        }
        self._items: list[OutputItem] = []
        self._sequence_numbers = count()
        self._has_started = False
        self._final: Json | None = None

    @property
    def json_cut_short(self) -> bool:
        return self._answer.is_json_cut_short

    def encode_chunk(self, chunk: Json) -> bytes:
        return encode_named_event(chunk)

    def encode_keep_alive(self) -> bytes:
        """Codex's idle timer ignores SSE comments, so the response's state is repeated."""
        events = self._starting_events() or [self._state_event("in_progress")]
        return self._encode(events)

    def encode_error(self, error: RequestError) -> bytes:
        failure = {"code": "server_error", "message": error.message}
        response = self._fields | {"status": "failed", "error": failure, "output": self._output()}
        failed = {"type": "response.failed", "response": response}
        return self._encode([*self._starting_events(), failed])

    def _make_chunks(self) -> list[Json]:
        if self._final:
            return []
        events = self._starting_events()
        for event in self._answer.read_events():
            events += self._to_events(event)
        if self._answer.ending:
            events += self._final_events()
        return self._number(events)

    def _make_whole_response(self) -> Json:
        self._make_chunks()
        assert self._final is not None
        return self._final

    def _starting_events(self) -> list[Json]:
        if self._has_started:
            return []
        self._has_started = True
        return [self._state_event("created"), self._state_event("in_progress")]

    def _state_event(self, name: str) -> Json:
        """Some clients take this output in the place of theirs, so the open item is in it too."""
        output = [item.to_json() for item in self._items]
        response = self._fields | {"status": "in_progress", "output": output}
        return {"type": f"response.{name}", "response": response}

    def _to_events(self, event: Event) -> list[Json]:
        """An item opens with its first text. A call cut before that would seem to need none."""
        part = event.part
        if isinstance(event, PartStarted):
            return []
        if isinstance(event, PartGrew):
            return self._open(part) + self._items[-1].grow(event.text)
        if part.kind == "call":
            return self._open(part) + self._items[-1].close("completed") if part.is_whole else []
        is_cut = self._answer.is_cut_short and part is self._answer.parts[-1]
        return self._open(part) + self._items[-1].close("incomplete" if is_cut else "completed")

    def _open(self, part: Part) -> list[Json]:
        """Adds the part's item, unless it is there already."""
        if self._items and self._items[-1].part is part:
            return []
        item = self._make_item(part, len(self._items))
        self._items.append(item)
        return item.open()

    def _make_item(self, part: Part, index: int) -> OutputItem:
        if part.kind == "text":
            return MessageOutput(part, index, self._logprobs)
        if part.kind == "reasoning":
            return ReasoningOutput(
                part,
                index,
                streams_summary=self._streams_summary,
                encrypted=self._encrypts_reasoning,
            )
        callee = self._toolbox.callee(part.name)
        return CALL_OUTPUTS[callee.kind](part, index, callee)

    def _final_events(self) -> list[Json]:
        is_complete = not self._answer.is_cut_short
        events = []
        if is_complete and not self._items:  # An empty answer is still a turn of the conversation.
            events = self._open(Part("text")) + self._items[-1].close("completed")

        status = "completed" if is_complete else "incomplete"
        self._final = self._fields | {
            "status": status,
            "completed_at": int(time.time()) if is_complete else None,
            "incomplete_details": None if is_complete else {"reason": "max_output_tokens"},
            "output": self._output(),
            "usage": self._usage(),
            "timings": timings(self._answer.generation),
        }
        if self._on_finished:
            self._on_finished(self._final)
        return [*events, {"type": f"response.{status}", "response": self._final}]

    def _output(self) -> list[Json]:
        return [item.to_json() for item in self._items if item.status != "in_progress"]

    def _usage(self) -> Json:
        generation = self._answer.generation
        output_tokens = len(generation.output_ids)
        return {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": generation.cached_tokens,
                "cache_write_tokens": 0,  # OpenAI counts here only the writes that cost extra.
            },
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + output_tokens,
        }

    def _number(self, events: list[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._sequence_numbers)} for event in events]

    def _encode(self, events: list[Json]) -> bytes:
        return b"".join(map(self.encode_chunk, self._number(events)))

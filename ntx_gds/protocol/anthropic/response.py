"""This module builds the response of /v1/messages, whole or as a stream of events."""

import secrets
import time

from ntx_gds.protocol.answers.chat_answer import ChatAnswer
from ntx_gds.protocol.anthropic.errors import error_body
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.events import Event, Part, PartEnded, PartGrew, PartStarted
from ntx_gds.protocol.formatting import sse
from ntx_gds.protocol.formatting.timings import timings
from ntx_gds.protocol.request import ChatRequest, Json
from ntx_gds.protocol.response import ResponseBuilder
from ntx_gds.protocol.served_model import ServedModel
from ntx_gds.protocol.validation.body import parse_json

# Claude Code abandons a stream that has had only pings for ten minutes, and starts again.
MAX_SILENCE_S = 240
PING = sse.encode_named_event({"type": "ping"})

_ID_BYTES = 12


class MessageResponse(ResponseBuilder):
    """Makes a content block of each part of an answer.

    Reasoning and text are streamed as they grow. A call is held back until it has ended, and is
    left out unless it is whole: the official clients complete partial JSON, and agents run a call
    as soon as its block stops.
    """

    def __init__(
        self, request: ChatRequest, answer: ChatAnswer, model: ServedModel, *, stream: bool
    ) -> None:
        super().__init__([answer.generation], stream=stream)
        self._answer = answer
        self._generation = answer.generation
        self._context = model.limit.context
        self._model_name = model.name
        self._id = f"msg_{secrets.token_hex(_ID_BYTES)}"
        self._offers_tools = request.offers_tools
        self._started = False
        self._last_chunk_at = time.monotonic()
        # These blocks have stopped, so the open block's index is the list's length.
        self._blocks: list[Json] = []

    @property
    def json_cut_short(self) -> bool:
        return self._answer.is_json_cut_short

    def encode_chunk(self, chunk: Json) -> bytes:
        return sse.encode_named_event(chunk)

    def encode_keep_alive(self) -> bytes:
        return PING + b"".join(map(self.encode_chunk, self.break_long_silence()))

    def break_long_silence(self) -> list[Json]:
        """Returns chunks that add no text, if there have been none for `MAX_SILENCE_S`.

        The keep-alives carry them, since a request that waits for its turn is in no pass.
        """
        is_open = self._started and not self._answer.ending
        if not is_open or time.monotonic() - self._last_chunk_at < MAX_SILENCE_S:
            return []
        self._last_chunk_at = time.monotonic()
        return self._sign_of_life()

    def encode_error(self, error: RequestError) -> bytes:
        return sse.encode_named_event(error_body(error))

    def _make_chunks(self) -> list[Json]:
        if self._answer.ending:
            return []
        chunks = []
        if not self._started:
            self._started = True
            chunks.append({"type": "message_start", "message": self._empty_message()})
        for event in self._answer.read_events():
            chunks += self._to_chunks(event)
        if self._answer.ending:
            chunks.append({"type": "message_delta", "delta": self._stop_fields(), **self._totals()})
            chunks.append({"type": "message_stop"})
        if chunks:
            self._last_chunk_at = time.monotonic()
        return chunks

    def _make_whole_response(self) -> Json:
        self._make_chunks()  # This makes the blocks of any unread output.
        content = {"content": self._blocks}
        return self._empty_message() | content | self._stop_fields() | self._totals()

    def _to_chunks(self, event: Event) -> list[Json]:
        part = event.part
        if part.kind == "call":
            return self._call_chunks(part) if isinstance(event, PartEnded) and part.is_whole else []
        if part.kind == "reasoning":
            return self._thinking_chunks(event)
        if isinstance(event, PartStarted):
            return [self._start(_text_block(""))]
        if isinstance(event, PartGrew):
            return [self._delta("text_delta", text=event.text)]
        return [self._stop(_text_block(part.text))]

    def _thinking_chunks(self, event: Event) -> list[Json]:
        if isinstance(event, PartStarted):
            return [self._start(_thinking_block("", signature=""))]
        if isinstance(event, PartGrew):
            return [self._delta("thinking_delta", thinking=event.text)]
        # The signature proves nothing, but some clients send reasoning back only if it has one.
        signature = event.part.id
        return [
            self._delta("signature_delta", signature=signature),
            self._stop(_thinking_block(event.part.text, signature)),
        ]

    def _call_chunks(self, call: Part) -> list[Json]:
        arguments = parse_json(call.text)  # A whole call has only what a request may hold.
        block = {"type": "tool_use", "id": f"toolu_{call.id}", "name": call.name}
        return [
            self._start(block | {"input": {}}),
            self._delta("input_json_delta", partial_json=sse.encode_json(arguments).decode()),
            self._stop(block | {"input": arguments}),
        ]

    def _sign_of_life(self) -> list[Json]:
        """Returns events that add no text, for a long prefill or a call that is held back."""
        last_kind = self._answer.parts[-1].kind if self._answer.parts else None
        if last_kind == "reasoning":
            return [self._delta("thinking_delta", thinking="")]
        if last_kind == "text":
            return [self._delta("text_delta", text="")]
        if not self._offers_tools:  # Such a client may take the first block to be the answer.
            return []
        # No block is open. Anthropic too sends empty thinking blocks, when it omits reasoning.
        part = Part("reasoning")
        return self._thinking_chunks(PartStarted(part)) + self._thinking_chunks(PartEnded(part))

    def _start(self, empty_block: Json) -> Json:
        index = len(self._blocks)
        return {"type": "content_block_start", "index": index, "content_block": empty_block}

    def _delta(self, delta_type: str, **fields: str) -> Json:
        delta = {"type": delta_type, **fields}
        return {"type": "content_block_delta", "index": len(self._blocks), "delta": delta}

    def _stop(self, block: Json) -> Json:
        index = len(self._blocks)
        self._blocks.append(block)
        return {"type": "content_block_stop", "index": index}

    def _empty_message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(output_tokens=0),
        }

    def _totals(self) -> Json:
        usage = self._usage(output_tokens=len(self._generation.output_ids))
        return {"usage": usage, "timings": timings(self._generation)}

    def _usage(self, output_tokens: int) -> Json:
        """The input counts always add up to the prompt, even before the cache has been searched."""
        cached_tokens = self._generation.cached_tokens
        return {
            "input_tokens": self._generation.prompt_tokens - cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": output_tokens,
        }

    def _stop_fields(self) -> Json:
        reason = self._stop_reason()
        stop_string = self._generation.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _stop_reason(self) -> str:
        ending = self._answer.ending
        if ending == "context" and len(self._generation.token_ids) >= self._context:
            return "model_context_window_exceeded"
        # The default limit on an answer is a `context` too. Clients go on after `max_tokens`.
        if ending in ("max_tokens", "context", "malformed_call"):
            return "max_tokens"
        if ending in ("stop_string", "cut_by_stop_string"):
            return "stop_sequence"
        has_call = any(block["type"] == "tool_use" for block in self._blocks)
        return "tool_use" if has_call else "end_turn"


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _thinking_block(thinking: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": thinking, "signature": signature}

"""This module is the adapter for /v1/chat/completions."""

from ntx_gds.protocol.answers.chat_answer import ChatAnswer
from ntx_gds.protocol.defaults import RequestDefaults
from ntx_gds.protocol.endpoint import Endpoint
from ntx_gds.protocol.events import Event, Part, PartGrew, PartStarted
from ntx_gds.protocol.openai.chat_request import ChatBody
from ntx_gds.protocol.openai.choices import Choice
from ntx_gds.protocol.openai.choices_response import CHAT_OBJECTS, ChoicesResponse
from ntx_gds.protocol.openai.logprobs import LogprobsFormatter
from ntx_gds.protocol.openai.unsupported import COMPLETION_ONLY_FIELDS, refuse_unsupported_fields
from ntx_gds.protocol.request import Json

_DELTA_KEYS = {"reasoning": "reasoning_content", "text": "content"}


class ChatEndpoint(Endpoint):
    """Answers OpenAI's chat completion requests."""

    def accept(self, body: object, defaults: RequestDefaults) -> ChoicesResponse:
        refuse_unsupported_fields(body, "/v1/completions", COMPLETION_ONLY_FIELDS)
        fields = ChatBody.parse(body)
        answers = self._model.start_chat(defaults.fill_chat(fields.to_request()))
        choices = [
            ChatChoice(index, answer, with_logprobs=fields.logprobs or fields.n_probs > 0)
            for index, answer in enumerate(answers)
        ]
        return ChoicesResponse(fields, CHAT_OBJECTS, self._model.name, choices)


class ChatChoice(Choice):
    """Formats a choice of /v1/chat/completions.

    Its stream has one entry for the role, then the deltas, and last one for the finish reason.
    """

    def __init__(self, index: int, answer: ChatAnswer, *, with_logprobs: bool) -> None:
        logprobs = LogprobsFormatter(answer.generation, answer.tokenizer) if with_logprobs else None
        super().__init__(index, answer.generation, logprobs)
        self._answer = answer
        self._role_sent = False
        self._call_index = -1  # This is the index of the latest call in the stream.

    def is_json_cut_short(self) -> bool:
        self.stream_entries()  # This parses any unread calls.
        return self._answer.is_json_cut_short

    def _make_stream_entries(self) -> list[Json]:
        entries = []
        if not self._role_sent:
            entries.append(self._entry("delta", {"role": "assistant", "content": ""}))
            self._role_sent = True

        logprobs = None
        if self._logprobs:
            logprobs = self._record_logprobs(self._logprobs.next_for_chat())
        deltas = [delta for delta in map(self._to_delta, self._answer.read_events()) if delta]
        if logprobs and not deltas:  # The text is held back, but its logprobs are not.
            deltas = [{}]
        for delta in deltas:
            entries.append(self._entry("delta", delta, logprobs))
            logprobs = None  # Only the first delta carries them.

        if self._finished:
            entries.append(self._entry("delta", {}, finish_reason=self._finish_reason()))
        return entries

    def _make_whole_entry(self) -> Json:
        calls = self._answer.calls
        content = self._answer.text_of("text")
        reasoning = self._answer.text_of("reasoning")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["content"] = content or None
            message["tool_calls"] = [_tool_call(call, call.text) for call in calls]
        logprobs = self._all_logprobs or None
        return self._entry("message", message, logprobs, self._finish_reason())

    def _finish_reason(self) -> str:
        if self._answer.is_cut_short:
            return "length"
        return "tool_calls" if self._answer.ending == "tool_calls" else "stop"

    def _to_delta(self, event: Event) -> Json | None:
        """Returns an event's delta, if it has one. A delta has one field, as clients expect."""
        part = event.part
        if isinstance(event, PartStarted) and part.kind == "call":
            self._call_index += 1
            return {"tool_calls": [{"index": self._call_index, **_tool_call(part, "")}]}
        if not isinstance(event, PartGrew):
            return None
        if part.kind == "call":
            function = {"arguments": event.text}
            return {"tool_calls": [{"index": self._call_index, "function": function}]}
        return {_DELTA_KEYS[part.kind]: event.text}


def _tool_call(call: Part, arguments: str) -> Json:
    function = {"name": call.name, "arguments": arguments}
    return {"id": f"call_{call.id}", "type": "function", "function": function}

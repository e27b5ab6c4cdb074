"""Each of these classes turns one part of an answer into an output item, and into its events."""

from abc import ABC, abstractmethod
from typing import Literal

from ntx_gds.protocol.events import Part
from ntx_gds.protocol.request import Json
from ntx_gds.protocol.responses.logprobs import TextLogprobs
from ntx_gds.protocol.responses.reasoning_token import pack_reasoning
from ntx_gds.protocol.responses.tools import Callee, custom_input
from ntx_gds.protocol.validation.past_arguments import read_arguments

Status = Literal["in_progress", "completed", "incomplete"]


class OutputItem(ABC):
    """Tracks one item. Call `open`, then `grow` for each piece of text, then `close`."""

    id_prefix: str

    def __init__(self, part: Part, index: int) -> None:
        self.part = part
        self.id = f"{self.id_prefix}_{part.id}"
        self.status: Status = "in_progress"
        self._index = index
        self._num_chars_sent = 0

    def open(self) -> list[Json]:
        return [self._item_event("added"), *self._opening_events()]

    def grow(self, text: str) -> list[Json]:
        self._num_chars_sent += len(text)
        return self._delta_events(text)

    def close(self, status: Status) -> list[Json]:
        self.status = status
        return [*self._closing_events(), self._item_event("done")]

    @abstractmethod
    def to_json(self) -> Json:
        """Returns the item as the events so far have made it."""

    @abstractmethod
    def _closing_events(self) -> list[Json]:
        """Returns the events that come before `response.output_item.done`."""

    def _opening_events(self) -> list[Json]:
        """Returns the events that follow `response.output_item.added`."""
        return []

    def _delta_events(self, text: str) -> list[Json]:
        return []

    @property
    def _text(self) -> str:
        return self.part.text[: self._num_chars_sent]

    def _item_event(self, stage: str) -> Json:
        event_type = f"response.output_item.{stage}"
        return {"type": event_type, "output_index": self._index, "item": self.to_json()}

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"item_id": self.id, "output_index": self._index}
        return {"type": f"response.{name}", **place, **fields}


class MessageOutput(OutputItem):
    """Writes text as a message with one part."""

    id_prefix = "msg"

    def __init__(self, part: Part, index: int, logprobs: TextLogprobs | None) -> None:
        super().__init__(part, index)
        self._logprobs = logprobs
        self._all_logprobs: list[Json] = []
        self._has_content = False

    def to_json(self) -> Json:
        return {
            "type": "message",
            "id": self.id,
            "status": self.status,
            "role": "assistant",
            "content": [self._content()] if self._has_content else [],
        }

    def _opening_events(self) -> list[Json]:
        self._has_content = True
        return [self._event("content_part.added", content_index=0, part=self._content())]

    def _delta_events(self, text: str) -> list[Json]:
        logprobs = self._logprobs.take(text) if self._logprobs else []
        self._all_logprobs += logprobs
        return [self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)]

    def _closing_events(self) -> list[Json]:
        logprobs = self._all_logprobs
        return [
            self._event("output_text.done", content_index=0, text=self._text, logprobs=logprobs),
            self._event("content_part.done", content_index=0, part=self._content()),
        ]

    def _content(self) -> Json:
        logprobs = list(self._all_logprobs)
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": logprobs}


class ReasoningOutput(OutputItem):
    """Writes reasoning both as `content` and as `summary`, since most clients read only one.

    Only one of them streams, or a client that shows both would interleave them. The other follows
    in one piece.
    """

    id_prefix = "rs"
    _PART_TYPES = {"content": "reasoning_text", "summary": "summary_text"}
    _PART_EVENTS = {"content": "content_part", "summary": "reasoning_summary_part"}
    _TEXT_EVENTS = {"content": "reasoning_text", "summary": "reasoning_summary_text"}

    def __init__(self, part: Part, index: int, *, streams_summary: bool, encrypted: bool) -> None:
        super().__init__(part, index)
        self._streamed_field = "summary" if streams_summary else "content"
        self._other_field = "content" if streams_summary else "summary"
        self._encrypted = encrypted
        self._opened_fields: list[str] = []

    def to_json(self) -> Json:
        item: Json = {"type": "reasoning", "id": self.id, "summary": [], "content": []}
        for field in self._opened_fields:
            item[field] = [{"type": self._PART_TYPES[field], "text": self._text}]
        if self._encrypted and self.status != "in_progress":
            item["encrypted_content"] = pack_reasoning(self._text)
        return item | {"status": self.status}

    def _opening_events(self) -> list[Json]:
        return [self._open_field(self._streamed_field)]

    def _delta_events(self, text: str) -> list[Json]:
        return [self._text_event(self._streamed_field, "delta", delta=text)]

    def _closing_events(self) -> list[Json]:
        return [
            *self._close_field(self._streamed_field),
            self._open_field(self._other_field),
            self._text_event(self._other_field, "delta", delta=self._text),
            *self._close_field(self._other_field),
        ]

    def _open_field(self, field: str) -> Json:
        self._opened_fields.append(field)
        return self._part_event(field, "added", "")

    def _close_field(self, field: str) -> list[Json]:
        text = self._text
        return [self._text_event(field, "done", text=text), self._part_event(field, "done", text)]

    def _part_event(self, field: str, stage: str, text: str) -> Json:
        part = {"type": self._PART_TYPES[field], "text": text}
        event = self._event(f"{self._PART_EVENTS[field]}.{stage}", part=part)
        return event | {f"{field}_index": 0}

    def _text_event(self, field: str, stage: str, **fields: str) -> Json:
        return self._event(f"{self._TEXT_EVENTS[field]}.{stage}", **fields) | {f"{field}_index": 0}


class CallOutput(OutputItem):
    """Writes a tool call. Close it only if it is whole."""

    def __init__(self, part: Part, index: int, callee: Callee) -> None:
        super().__init__(part, index)
        self._callee = callee

    def _call_fields(self) -> Json:
        return {"id": self.id, "call_id": f"call_{self.part.id}", "status": self.status}

    def _name_fields(self) -> Json:
        namespace = self._callee.namespace
        return {"name": self._callee.name} | ({"namespace": namespace} if namespace else {})


class FunctionCallOutput(CallOutput):
    """Writes the call of a function."""

    id_prefix = "fc"

    def to_json(self) -> Json:
        fields = self._call_fields() | self._name_fields()
        return {"type": "function_call", **fields, "arguments": self._text}

    def _delta_events(self, text: str) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=text)]

    def _closing_events(self) -> list[Json]:
        name = self._callee.name
        return [self._event("function_call_arguments.done", name=name, arguments=self._text)]


class CustomCallOutput(CallOutput):
    """Writes the call of a custom tool.

    Its input is held back until it is whole, since a part of a plain text looks like all of one.
    """

    id_prefix = "ctc"

    def to_json(self) -> Json:
        fields = self._call_fields() | self._name_fields()
        return {"type": "custom_tool_call", **fields, "input": self._input()}

    def _closing_events(self) -> list[Json]:
        text = self._input()
        return [
            self._event("custom_tool_call_input.delta", delta=text),
            self._event("custom_tool_call_input.done", input=text),
        ]

    def _input(self) -> str:
        return custom_input(self._text) if self.status == "completed" else ""


class ToolSearchOutput(CallOutput):
    """Writes a search for tools, whose arguments are an object and have no events."""

    id_prefix = "ts"

    def to_json(self) -> Json:
        arguments = read_arguments(self._text) if self.status == "completed" else {}
        fields = self._call_fields() | {"execution": "client", "arguments": arguments}
        return {"type": "tool_search_call", **fields}

    def _closing_events(self) -> list[Json]:
        return []


CALL_OUTPUTS: dict[str, type[CallOutput]] = {
    "function": FunctionCallOutput,
    "custom": CustomCallOutput,
    "tool_search": ToolSearchOutput,
}

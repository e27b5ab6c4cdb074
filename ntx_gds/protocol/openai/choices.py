"""One answer of a request, as parts of a stream and as a whole. The whole is the sum of the parts."""

import secrets
from abc import ABC, abstractmethod
from typing import Any

from ntx_gds.protocol.openai.logprobs import Logprobs
from ntx_gds.protocol.readers import Reader
from ntx_gds.protocol.tools.json_parser import CallDelta
from ntx_gds.sampling.request import GenerationRequest

Json = dict[str, Any]


class Choice(ABC):
    def __init__(
        self, index: int, generation: GenerationRequest, logprobs: Logprobs | None
    ) -> None:
        self.generation, self._index, self._logprobs = generation, index, logprobs
        self._all_logprobs: dict[str, list[Any]] = {}
        self._finished = False

    def parts(self) -> list[Json]:
        """Entries for a chunk's `choices` that are new since the last call."""
        if self._finished:
            return []
        self._finished = not self.generation.remaining_tokens
        return self._parts(self.generation.read())

    def whole(self) -> Json:
        self.parts()
        return self._whole()

    @abstractmethod
    def _parts(self, text: str) -> list[Json]: ...

    @abstractmethod
    def _whole(self) -> Json: ...

    def _entry(
        self, body: Json, logprobs: Json | None = None, finish_reason: str | None = None
    ) -> Json:
        return {"index": self._index, **body, "logprobs": logprobs, "finish_reason": finish_reason}

    def _keep(self, logprobs: Json) -> Json | None:
        for key, values in logprobs.items():
            self._all_logprobs.setdefault(key, []).extend(values)
        return logprobs if any(logprobs.values()) else None


class CompletionChoice(Choice):
    def __init__(
        self, index: int, generation: GenerationRequest, logprobs: Logprobs | None, echo: str
    ) -> None:
        super().__init__(index, generation, logprobs)
        self._echo, self._text = echo, ""

    def _parts(self, text: str) -> list[Json]:
        text, self._echo = self._echo + text, ""
        self._text += text
        logprobs = self._keep(self._logprobs.completion()) if self._logprobs else None
        reason = self.generation.finish_reason if self._finished else None
        return [self._entry({"text": text}, logprobs, reason)] if text or logprobs or reason else []

    def _whole(self) -> Json:
        return self._entry(
            {"text": self._text}, self._all_logprobs or None, self.generation.finish_reason
        )


class ChatChoice(Choice):
    def __init__(
        self, index: int, generation: GenerationRequest, logprobs: Logprobs | None, reader: Reader
    ) -> None:
        super().__init__(index, generation, logprobs)
        self._reader, self._opened = reader, False
        self._reasoning, self._content, self._calls = "", "", list[Json]()

    def _parts(self, text: str) -> list[Json]:
        parts = (
            [] if self._opened else [self._entry({"delta": {"role": "assistant", "content": ""}})]
        )
        self._opened = True
        logprobs = self._keep(self._logprobs.chat()) if self._logprobs else None
        deltas = self._deltas(text) or ([{}] if logprobs else [])
        parts += (
            self._entry({"delta": delta}, None if n else logprobs) for n, delta in enumerate(deltas)
        )
        return (
            [*parts, self._entry({"delta": {}}, None, self._reason())] if self._finished else parts
        )

    def _whole(self) -> Json:
        content = None if self._calls and not self._content else self._content
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if self._reasoning:
            message["reasoning_content"] = self._reasoning
        if self._calls:
            message["tool_calls"] = self._calls
        return self._entry({"message": message}, self._all_logprobs or None, self._reason())

    def _reason(self) -> str:
        reason = self.generation.finish_reason
        return "tool_calls" if self._calls and reason == "stop" else reason

    def _deltas(self, text: str) -> list[Json]:
        """One kind in each, as some clients read only the first that they find."""
        reasoning, content, calls = self._reader.read(text, self._finished)
        self._reasoning += reasoning
        self._content += content
        texts = [
            {key: value}
            for key, value in (("reasoning_content", reasoning), ("content", content))
            if value
        ]
        return [*texts, *({"tool_calls": [self._add_call(call)]} for call in calls)]

    def _add_call(self, delta: CallDelta) -> Json:
        if delta.name is None:
            self._calls[-1]["function"]["arguments"] += delta.arguments
            return {"index": len(self._calls) - 1, "function": {"arguments": delta.arguments}}
        function = {"name": delta.name, "arguments": delta.arguments}
        call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
        self._calls.append(call | {"function": dict(function)})
        return {"index": len(self._calls) - 1, **call, "function": function}

"""This module builds the responses of /completion and /infill, in llama-server's own shape."""

from collections.abc import Sequence
from typing import Any

from ntx_gds.protocol.formatting.timings import timings
from ntx_gds.protocol.llama_cpp.completion_request import NativeBody
from ntx_gds.protocol.llama_cpp.line_limits import LineLimitedText
from ntx_gds.protocol.openai.logprobs import LogprobsFormatter
from ntx_gds.protocol.request import Json
from ntx_gds.protocol.response import ResponseBuilder
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.tokenizer.tokenizer import Tokenizer

_SLOT = 0  # Clients expect the id of a slot, though ntx-gds has none.


class NativeAnswer:
    """Formats one generation. As in llama-server, the token that ends the turn counts as one.

    `about_request` has those fields of the summary that are known before the generation runs.
    """

    def __init__(
        self,
        index: int,
        generation: GenerationRequest,
        text: LineLimitedText,
        tokenizer: Tokenizer,
        fields: NativeBody,
        about_request: Json,
    ) -> None:
        self.generation = generation
        self._index = index
        self._text = text
        self._fields = fields
        self._about_request = about_request
        self._formatter = LogprobsFormatter(generation, tokenizer, lists_end_of_turn=True)
        # These add up the parts that have been read.
        self._content = ""
        self._token_ids: list[int] = []
        self._probabilities: list[Json] = []
        self._stream_ended = False

    def chunks(self) -> list[Json]:
        """Returns the new chunks. The last has the summary, and no content."""
        if self._stream_ended:
            return []
        chunks = []
        part = self._read_part()
        if part["content"] or part["tokens"]:
            chunk = self._progress() | part | {"stop": False}
            if self._fields.timings_per_token:
                chunk["timings"] = timings(self.generation)
            chunks.append(chunk)
        if self.generation.finished:
            self._stream_ended = True
            chunks.append(self._summary({"content": "", "tokens": []}))
        return chunks

    def whole(self) -> Json:
        """Returns the summary with all of the content."""
        self._read_part()
        token_ids = self._token_ids if self._fields.return_tokens else []
        output: Json = {"content": self._content, "tokens": token_ids}
        if self._probabilities:
            output["completion_probabilities"] = self._probabilities
        return self._summary(output)

    def _read_part(self) -> Json:
        new_tokens = self._formatter.take_new_tokens()
        part: Json = {
            "content": self.generation.read_text(),
            "tokens": [scored.token for scored in new_tokens],
        }
        self._content += part["content"]
        self._token_ids += part["tokens"]
        if self._fields.n_probs or self._fields.logprobs:
            probabilities = self._formatter.as_entries(new_tokens, with_ids=True)
            part["completion_probabilities"] = probabilities
            self._probabilities += probabilities
        return part

    def _progress(self) -> Json:
        return {
            "index": self._index,
            "id_slot": _SLOT,
            "tokens_predicted": len(self._token_ids),
            "tokens_evaluated": self.generation.prompt_tokens,
        }

    def _summary(self, output: Json) -> Json:
        generation = self.generation
        stop_type = self._stop_type()
        # The last token that was sampled has no KV.
        tokens_cached = generation.prompt_tokens + max(len(self._token_ids) - 1, 0)
        summary = self._progress() | output | self._about_request
        summary |= {
            "stop": True,
            "stop_type": stop_type,
            "stopping_word": generation.stop_string if stop_type == "word" else "",
            "has_new_line": "\n" in self._content,
            "truncated": summary["truncated"] or generation.cut_short_by == "context",
            "tokens_cached": tokens_cached,
            "timings": timings(generation),
        }
        paths = self._fields.response_fields
        return _select(summary, paths) if paths else summary

    def _stop_type(self) -> str:
        if self._text.reached_limit:
            return "limit"
        if self.generation.stop_string:
            return "word"
        return "limit" if self.generation.cut_short_by else "eos"


class NativeResponse(ResponseBuilder):
    """Holds a request's answers. With several, the response is a list. No `[DONE]` is sent."""

    def __init__(self, answers: Sequence[NativeAnswer], *, stream: bool) -> None:
        super().__init__([answer.generation for answer in answers], stream=stream)
        self._answers = answers

    def _make_chunks(self) -> list[Json]:
        return [chunk for answer in self._answers for chunk in answer.chunks()]

    def _make_whole_response(self) -> Any:
        results = [answer.whole() for answer in self._answers]
        return results if len(results) > 1 else results[0]


def _select(summary: Json, paths: Sequence[str]) -> Json:
    """Maps each path, such as `timings/prompt_n`, to its value. One with no value is left out."""
    selected = {}
    for path in paths:
        value: Any = summary
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected

"""The Python API."""

import logging
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, overload

from ntx_gds.chat.format import ChatFormat, TextPrompt
from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.grammar import Grammars
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import SamplerConfig
from ntx_gds.scheduler.thread import EngineThread

Conversation = Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    temperature: float = SamplerConfig.temperature  # 0 is greedy
    top_k: int = SamplerConfig.top_k  # 0 keeps all
    top_p: float = SamplerConfig.top_p
    min_p: float = SamplerConfig.min_p
    repeat_penalty: float = SamplerConfig.repeat_penalty
    presence_penalty: float = SamplerConfig.presence_penalty
    frequency_penalty: float = SamplerConfig.frequency_penalty
    seed: int | None = None
    max_tokens: int | None = None  # None runs until the answer ends or the context is full
    stop: str | Sequence[str] = ()
    json_schema: dict[str, Any] | None = None
    reasoning_effort: str | None = None  # for messages: "none", "low", "medium" or "high"

    def __post_init__(self) -> None:
        for name in ("top_k", "seed", "max_tokens"):
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, int) and value >= 0
            ):
                raise NtxError(f"{name} is {value!r}. It must be a whole number, 0 or more.")
        self._sampling()

    def _sampling(self) -> SamplerConfig:
        shape = self.temperature, self.top_k, self.top_p, self.min_p
        return SamplerConfig(
            *shape, self.repeat_penalty, self.seed, self.presence_penalty, self.frequency_penalty
        )


Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    tokens: list[int]
    logprobs: list[float]  # the model's own, of each token
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int  # of the prompt, that the model did not have to read again


class _LogReporter(Reporter):
    def note(self, message: str) -> None:
        logging.getLogger("ntx_gds").info(message)

    def warn(self, message: str) -> None:
        logging.getLogger("ntx_gds").warning(message)


class LLM:
    """A loaded model. The arguments are the command line's options. Threads may share one, and then share passes."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        context: int = 4096,
        max_seqs: int = 256,
        vram: str | int | None = None,
        ram: str | int | None = None,
        device: int | None = None,
        backend: Literal["auto", "cuda", "cpu"] = "auto",
        io: Literal["auto", "gds", "direct", "buffered"] = "auto",
        mirrors: Iterable[str | os.PathLike[str]] = (),
        kv_type: Literal["f16", "q8_0"] = "f16",
        draft: str | os.PathLike[str] = "auto",
        tree_nodes: int | None = None,
        skip_layers: float | None = None,
    ) -> None:
        workload, (vram, ram) = (
            InteractiveWorkload(max_seqs),
            (None if size is None else str(size) for size in (vram, ram)),
        )
        placement, drafts = (vram, ram, device, backend, io), (os.fspath(draft), tree_nodes)
        copies = (
            [Path(mirrors)] if isinstance(mirrors, str | os.PathLike) else list(map(Path, mirrors))
        )
        settings = Settings(
            os.fspath(model), context, *placement, kv_type, skip_layers, *drafts, copies
        )
        self._runtime = Runtime(settings, _LogReporter())
        self._grammars = Grammars(self._runtime.tokenizer)
        self._engine = EngineThread(self._runtime.engine(workload))
        weakref.finalize(self, self._engine.close, wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Blocks until the GPU's memory and the pinned RAM are free."""
        self._engine.close()

    @overload
    def generate(self, prompts: str, params: SamplingParams | None = None) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompts: Iterable[str], params: Params = None) -> list[Completion]: ...
    def generate(
        self, prompts: str | Iterable[str], params: Params = None
    ) -> Completion | list[Completion]:
        """Continues a text, or many texts in shared passes, with no chat template."""
        if isinstance(prompts, str):
            return self._complete(self._text_prompt, [prompts], params)[0]
        return self._complete(self._text_prompt, list(prompts), params)

    @overload
    def chat(self, messages: Conversation, params: SamplingParams | None = None) -> Completion: ...
    @overload
    def chat(self, messages: Sequence[Conversation], params: Params = None) -> list[Completion]: ...
    def chat(self, messages: Sequence[Any], params: Params = None) -> Completion | list[Completion]:
        """Answers a list of {"role": ..., "content": ...}, or many such lists in shared passes."""
        if all(isinstance(each, list | tuple) for each in messages):
            return self._complete(self._chat_prompt, messages, params)
        return self._complete(self._chat_prompt, [messages], params)[0]

    def stream(
        self, prompt: str | Conversation, params: SamplingParams | None = None
    ) -> Generator[str, None, None]:
        """The text of `generate` for a string, or of `chat` for messages, in pieces. Closing it stops the answer."""
        params = params or SamplingParams()
        encoded = (
            self._text_prompt(prompt, params)
            if isinstance(prompt, str)
            else self._chat_prompt(prompt, params)
        )
        return self._pieces(self._generation(encoded, params))

    def _pieces(self, request: GenerationRequest) -> Generator[str, None, None]:
        with closing(self._engine.run([request])) as pieces:
            yield from (text for _, text in pieces)

    def _complete(
        self,
        encode: Callable[[Any, SamplingParams], TextPrompt],
        prompts: Sequence[Any],
        params: Params,
    ) -> list[Completion]:
        each = (
            params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        )
        if len(each) != len(prompts):
            raise NtxError(
                f"There are {len(prompts)} prompts but {len(each)} SamplingParams. Give one, or one each."
            )
        requests, texts = (
            list(map(self._generation, map(encode, prompts, each), each)),
            [""] * len(prompts),
        )
        with closing(self._engine.run(requests)) as pieces:
            for number, text in pieces:
                texts[number] += text
        return list(map(_completion, requests, texts))

    def _generation(self, prompt: TextPrompt, params: SamplingParams) -> GenerationRequest:
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        constraint = (
            None if params.json_schema is None else self._grammars.json_schema(params.json_schema)
        )
        (tokens, tokenizer, stream), context = prompt, self._runtime.settings.context
        sampling, most = params._sampling(), params.max_tokens
        return GenerationRequest(
            tokens, tokenizer, sampling, context, most, stops, constraint=constraint, stream=stream
        )

    def _text_prompt(self, prompt: object, params: SamplingParams) -> TextPrompt:
        if not isinstance(prompt, str):
            raise NtxError(
                f"A prompt is a {type(prompt).__name__}. Give strings to generate, and messages to chat."
            )
        if params.reasoning_effort is not None:
            raise NtxError(
                "reasoning_effort needs the chat template, which a string does not get. Give messages."
            )
        return TextPrompt.raw(self._runtime.tokenizer, prompt)

    def _chat_prompt(self, messages: Conversation, params: SamplingParams) -> TextPrompt:
        if not messages or not all(
            isinstance(message, Mapping) and "role" in message for message in messages
        ):
            raise NtxError(
                'A conversation is a list of messages such as {"role": "user", "content": "Hello"}.'
            )
        variables, direct = (
            self._chat_format.effort_variables(params.reasoning_effort),
            params.json_schema is not None,
        )
        return self._chat_format.text_prompt(
            [dict(message) for message in messages], variables, direct=direct
        )

    @cached_property
    def _chat_format(self) -> ChatFormat:
        if not self._runtime.template:
            raise NtxError(f"{self._runtime.model.file.path} has no chat template. Use generate().")
        return ChatFormat(self._runtime.template, self._runtime.tokenizer)


def _completion(request: GenerationRequest, text: str) -> Completion:
    return Completion(
        text=text,
        tokens=request.output_ids,
        logprobs=request.logprobs,
        finish_reason=request.finish_reason,
        prompt_tokens=request.prompt_tokens,
        cached_tokens=request.cached_tokens,
    )

"""A chat's turns and its slash commands."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from os.path import expanduser
from pathlib import Path
from typing import Any

from ntx_gds.chat.format import ChatFormat
from ntx_gds.chat.template import TemplateError
from ntx_gds.cli.chat.conversation import Conversation, Prompt
from ntx_gds.cli.chat.file import Message, load_chat, save_chat
from ntx_gds.cli.chat.view import PlainView
from ntx_gds.errors import NtxError
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop

HELP = {
    "/reset": "Forget the conversation, but not the system message",
    "/system": "Show the system message; /system TEXT sets it, and /system - removes it",
    "/save": "/save FILE writes the conversation",
    "/load": "/load FILE replaces the conversation",
    "/help": "Show this",
    "/exit": "End the chat, as Ctrl-D does",
}
_COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Answering:
    chat_format: ChatFormat
    variables: dict[str, Any]  # for the template
    sampling: SamplerConfig
    context: int
    max_tokens: int | None
    stops: Sequence[str]

    def generation(self, prompt: list[int]) -> GenerationRequest:
        tokenizer, stream = self.chat_format.tokenizer, self.chat_format.stream()
        return GenerationRequest(
            prompt,
            tokenizer,
            self.sampling,
            self.context,
            self.max_tokens,
            self.stops,
            stream=stream,
        )


class Session:
    def __init__(
        self, engine: EngineLoop, how: Answering, view: PlainView, system: str | None
    ) -> None:
        self._engine, self._how, self._view = engine, how, view
        self._conversation = Conversation(system)
        self._stopping = self.ended = False

    def interrupt(self) -> None:
        """For a signal handler. An exception inside a pass would ruin the engine, so this waits for the pass."""
        self._stopping = True

    def take(self, line: str, refuse: Callable[[NtxError], None]) -> None:
        """Mistakes that leave the chat as it was go to `refuse`. The engine's own errors are raised."""
        self._stopping, question = False, {"role": "user", "content": line}
        try:
            if command := _COMMAND.fullmatch(line.rstrip()):
                return self._run(command[1], command[2] or "")
            if not line.strip():
                return None
            how = self._how
            encode = partial(how.chat_format.template.encode, variables=how.variables)
            prompt = self._conversation.prompt(question, encode, how.context, how.max_tokens)
            answer = how.generation(prompt.tokens)
        except TemplateError as error:
            return refuse(
                NtxError(f"The model's chat template {error.cause}. Try /system - or /reset.")
            )
        except NtxError as error:
            return refuse(error)
        self._drop_before(prompt.first)
        if reply := self._answer(prompt, answer):
            self._conversation.messages += [question, reply]
        return refuse(answer.error) if answer.error else None

    def _drop_before(self, first: int) -> None:
        conversation = self._conversation
        dropped = [
            each["content"]
            for each in conversation.messages[conversation.first : first]
            if _is_user(each)
        ]
        conversation.first = first
        if dropped:
            which = _quote(dropped[0]) + (f" to {_quote(dropped[-1])}" if dropped[1:] else "")
            self._view.note(
                f"The context of {self._how.context} tokens is nearly full, so the model no longer sees "
                f"{_count(len(dropped), 'earlier turn')}: {which}. /save still writes them all."
            )

    def _answer(self, prompt: Prompt, answer: GenerationRequest) -> Message | None:
        engine, started = self._engine, time.monotonic()
        splitter, pieces = self._how.chat_format.splitter(prompt.tokens), []
        tokens, seconds = engine.decode.tokens, engine.decode.seconds

        def wants_pass() -> bool:
            return not answer.finished and not self._stopping

        def show_new_text(requests: list[GenerationRequest]) -> None:
            pieces.append(splitter.push(answer.read()))
            self._view.show(*pieces[-1])

        with self._view.answer(lambda: self._stopping):
            engine.add(answer)
            engine.run(wants_pass, after_pass=show_new_text)
            stopped = not answer.finished
            engine.cancel(answer)
            pieces.append(splitter.finish())
            self._view.show(*pieces[-1])
        tokens, seconds = engine.decode.tokens - tokens, engine.decode.seconds - seconds
        self._summarise(
            answer, stopped, tokens / seconds if seconds else None, time.monotonic() - started
        )
        reasoning, content = ("".join(part) for part in zip(*pieces, strict=True))
        if not content and (stopped or answer.error):
            self._view.note("There was no answer, so that message is left out of the conversation.")
            return None
        return {"role": "assistant", "content": content} | (
            {"reasoning_content": reasoning} if reasoning else {}
        )

    def _summarise(
        self, answer: GenerationRequest, stopped: bool, tok_s: float | None, seconds: float
    ) -> None:
        used, context = answer.prompt_tokens + len(answer.output_ids), self._how.context
        if used >= context:
            self._view.warn(
                f"The answer was cut off, because the context of {context} is full. Raise -c."
            )
        rate = "" if tok_s is None else f", {tok_s:.2f} tok/s"
        self._view.summarise(
            f"{'stopped at ' * stopped}{_count(len(answer.output_ids), 'token')}{rate}, {seconds:.1f} s | "
            f"prompt {answer.prompt_tokens - answer.cached_tokens} new, {answer.cached_tokens} cached | "
            f"context {used}/{context}"
        )

    def _run(self, name: str, argument: str) -> None:
        match name, bool(argument):
            case "/reset", False:
                self._conversation = Conversation(self._conversation.system)
                self._view.note("The conversation is forgotten.")
            case "/system", False:
                self._view.note(self._conversation.system or "There is no system message of yours.")
            case "/system", True:
                self._conversation.system = None if argument == "-" else argument
                self._view.note(f"The system message is {'removed' if argument == '-' else 'set'}.")
            case "/save", True:
                save_chat(path := _path(argument), messages := self._conversation.since(0))
                self._view.note(f"Saved {_count(len(messages), 'message')} to {path}.")
            case "/load", True:
                self._conversation = Conversation.of(messages := load_chat(path := _path(argument)))
                last = f" The last is {_quote(messages[-1]['content'])}." if messages else ""
                self._view.note(f"Loaded {_count(len(messages), 'message')} from {path}.{last}")
            case "/help", False:
                self._view.note("\n".join(f"{command:<9}{text}" for command, text in HELP.items()))
            case "/exit", False:
                self.ended = True
            case "/save" | "/load", False:
                raise NtxError(f"{name} needs a file. Write it like {name} chat.json.")
            case _:
                cause = "takes nothing after it" if name in HELP else "is not a command"
                raise NtxError(
                    f"{name:.40} {cause}. See /help, or start the line with a space to send it as it is."
                )


def _path(text: str) -> Path:
    if "\0" in text:
        raise NtxError("A file's name cannot hold a NUL character. Choose another name.")
    return Path(expanduser(text))


def _is_user(message: Message) -> bool:
    return message["role"] == "user"


def _quote(text: str) -> str:
    words = " ".join(text.split())
    return f'"{words[:40]}{"..." * (len(words) > 40)}"'


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"

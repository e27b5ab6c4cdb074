"""A session answers the user's messages, and runs the slash commands."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import expanduser
from pathlib import Path
from typing import Any, NamedTuple

from ntx_gds.chat.format import ChatFormat
from ntx_gds.chat.template import TemplateError
from ntx_gds.cli.chat.conversation import Conversation, Prompt
from ntx_gds.cli.chat.file import Message, load_chat, save_chat
from ntx_gds.cli.chat.view import PlainView
from ntx_gds.errors import NtxError
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.tokenizer.context_limit import ContextLimit

SLASH_COMMANDS = {
    "/reset": "Forget the conversation, but not the system message",
    "/system": "Show the system message; /system TEXT sets it, and /system - removes it",
    "/save": "/save FILE writes the conversation",
    "/load": "/load FILE replaces the conversation",
    "/help": "Show this",
    "/exit": "End the chat, as Ctrl-D does",
}
_COMMAND_PATTERN = re.compile(r"(?P<name>/[a-z]+)(?:\s+(?P<argument>.*))?", re.DOTALL)
_MAX_QUOTE_CHARS = 40


@dataclass(frozen=True, kw_only=True)
class ChatConfig:
    """Holds what stays the same for every answer of a chat."""

    chat_format: ChatFormat
    template_variables: dict[str, Any]
    sampling: SamplerConfig
    limit: ContextLimit
    stops: Sequence[str]

    def encode(self, messages: list[Message]) -> list[int]:
        """Raises PromptTooLongError if the prompt leaves no room in the context."""
        return self.chat_format.template.encode(messages, self.template_variables, self.limit)

    def make_request(self, prompt_tokens: list[int]) -> GenerationRequest:
        return GenerationRequest(
            prompt_tokens,
            self.chat_format.tokenizer,
            self.sampling,
            self.limit.context_for(len(prompt_tokens)),
            self.limit.answer_tokens,
            self.stops,
            stream=self.chat_format.stream(prompt_tokens),
        )


class _Reply(NamedTuple):
    reasoning: str
    content: str
    interrupted: bool

    def to_message(self) -> Message:
        message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        return message


class Session:
    """Runs one chat on the calling thread. `ended` becomes true after /exit."""

    def __init__(
        self, engine: EngineLoop, config: ChatConfig, view: PlainView, system: str | None
    ) -> None:
        self.ended = False
        self._engine = engine
        self._config = config
        self._view = view
        self._conversation = Conversation(system)
        self._stopping = False

    def interrupt(self) -> None:
        """Stops the prompt within a layer, or the answer after its current pass.

        A signal handler may call it. It only sets a flag, because an exception inside a pass would
        ruin the engine.
        """
        self._stopping = True

    def handle_line(self, line: str, on_error: Callable[[NtxError], None]) -> None:
        """Runs a slash command, or blocks until a message is answered.

        An error that the chat can survive goes to `on_error`. The engine's own errors are raised.
        """
        self._stopping = False
        if not line.strip():
            return
        config = self._config
        command = _COMMAND_PATTERN.fullmatch(line.rstrip())
        question = {"role": "user", "content": line}
        try:
            if command:
                self._run_command(command["name"], command["argument"] or "")
                return
            prompt = self._conversation.make_prompt(question, config.encode, config.limit)
            request = config.make_request(prompt.tokens)
        except TemplateError as error:
            on_error(NtxError(f"The model's chat template {error.cause}. Try /system - or /reset."))
            return
        except NtxError as error:
            on_error(error)
            return

        self._hide_old_turns(prompt.first_visible)
        self._answer(question, prompt, request)
        if request.error:
            on_error(request.error)

    def _hide_old_turns(self, first_visible: int) -> None:
        questions = self._conversation.hide_before(first_visible)
        if not questions:
            return
        span = _quote(questions[0])
        if len(questions) > 1:
            span += f" to {_quote(questions[-1])}"
        turns = _count(len(questions), "earlier turn")
        self._view.note(
            f"The context of {self._config.limit.context} tokens is nearly full, "
            f"so the model no longer sees {turns}: {span}. /save still writes them all."
        )

    def _answer(self, question: Message, prompt: Prompt, request: GenerationRequest) -> None:
        """Shows the answer and its statistics, and adds the turn to the conversation."""
        started_at = time.monotonic()
        tokens_before = self._engine.decode.tokens
        seconds_before = self._engine.decode.seconds
        reply = self._stream_reply(prompt, request)

        decode_tokens = self._engine.decode.tokens - tokens_before
        decode_s = self._engine.decode.seconds - seconds_before
        self._show_summary(
            request,
            interrupted=reply.interrupted,
            tok_s=decode_tokens / decode_s if decode_s else None,
            seconds=time.monotonic() - started_at,
        )
        if not reply.content and (reply.interrupted or request.error):
            self._view.note("There was no answer, so that message is left out of the conversation.")
        else:
            self._conversation.messages += [question, reply.to_message()]

    def _stream_reply(self, prompt: Prompt, request: GenerationRequest) -> _Reply:
        """Runs the request until it finishes or is interrupted, and shows its text as it comes."""
        splitter = self._config.chat_format.splitter(prompt.tokens)
        reasoning_pieces = []
        content_pieces = []

        def show(piece: tuple[str, str]) -> None:
            reasoning, content = piece
            reasoning_pieces.append(reasoning)
            content_pieces.append(content)
            self._view.show(reasoning, content)

        def wants_pass() -> bool:
            return not request.finished and not self._stopping

        def show_new_text(requests: list[GenerationRequest]) -> None:
            show(splitter.push(request.read_text()))

        with self._view.answer(is_stopping=lambda: self._stopping):
            self._engine.add(request)
            self._engine.run(wants_pass, show_new_text, is_cancelled=lambda _: self._stopping)
            interrupted = not request.finished
            self._engine.cancel(request)
            show(splitter.finish())
        return _Reply("".join(reasoning_pieces), "".join(content_pieces), interrupted)

    def _show_summary(
        self, request: GenerationRequest, *, interrupted: bool, tok_s: float | None, seconds: float
    ) -> None:
        limit = self._config.limit
        used_context = request.prompt_tokens + len(request.output_ids)
        if used_context >= limit.context_for(request.prompt_tokens):
            cause = limit.describe_end(request.prompt_tokens)
            self._view.warn(f"The answer was cut off, because {cause}")

        answer_summary = _count(len(request.output_ids), "token")
        if interrupted:
            answer_summary = f"stopped at {answer_summary}"
        if tok_s is not None:
            answer_summary += f", {tok_s:.2f} tok/s"
        prefilled_tokens = request.prompt_tokens - request.cached_tokens
        self._view.show_summary(
            f"{answer_summary}, {seconds:.1f} s | "
            f"prompt {prefilled_tokens} new, {request.cached_tokens} cached | "
            f"context {used_context}/{limit.context}"
        )

    def _run_command(self, name: str, argument: str) -> None:
        match name, argument:
            case "/reset", "":
                self._conversation = Conversation(self._conversation.system)
                self._view.note("The conversation is forgotten.")
            case "/system", "":
                self._view.note(self._conversation.system or "There is no system message of yours.")
            case "/system", "-":
                self._conversation.system = None
                self._view.note("The system message is removed.")
            case "/system", _:
                self._conversation.system = argument
                self._view.note("The system message is set.")
            case "/save" | "/load", "":
                raise NtxError(f"{name} needs a file. Write it like {name} chat.json.")
            case "/save", _:
                self._save(_parse_path(argument))
            case "/load", _:
                self._load(_parse_path(argument))
            case "/help", "":
                lines = [f"{command:<9}{text}" for command, text in SLASH_COMMANDS.items()]
                self._view.note("\n".join(lines))
            case "/exit", "":
                self.ended = True
            case _:
                cause = "takes nothing after it" if name in SLASH_COMMANDS else "is not a command"
                raise NtxError(
                    f"{name[:_MAX_QUOTE_CHARS]} {cause}. "
                    "See /help, or start the line with a space to send it as it is."
                )

    def _save(self, path: Path) -> None:
        messages = self._conversation.to_messages()
        save_chat(path, messages)
        self._view.note(f"Saved {_count(len(messages), 'message')} to {path}.")

    def _load(self, path: Path) -> None:
        messages = load_chat(path)
        self._conversation = Conversation.from_messages(messages)
        note = f"Loaded {_count(len(messages), 'message')} from {path}."
        if messages:
            note += f" The last is {_quote(messages[-1]['content'])}."
        self._view.note(note)


def _parse_path(text: str) -> Path:
    if "\0" in text:
        raise NtxError("A file's name cannot hold a NUL character. Choose another name.")
    return Path(expanduser(text))


def _quote(text: str) -> str:
    """Quotes the start of a text, on one line."""
    one_line = " ".join(text.split())
    if len(one_line) > _MAX_QUOTE_CHARS:
        one_line = f"{one_line[:_MAX_QUOTE_CHARS]}..."
    return f'"{one_line}"'


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"

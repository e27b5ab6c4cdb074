"""Turns a conversation into token ids with the chat template in the model's file."""

import re
from collections.abc import Mapping
from typing import Any

from ntx_gds.chat.harmony import uses_harmony, with_thinking
from ntx_gds.chat.template_process import TemplateProcess
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.tokenizer.special_tokens import (
    BREAK,
    break_specials,
    break_unfinished_special,
    well_formed,
)
from ntx_gds.tokenizer.tokenizer import Tokenizer

_TOKEN_VARIABLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}
RESERVED_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt", *_TOKEN_VARIABLES})
_FREE_TEXT_KEYS = ("content", "text", "reasoning_content", "thinking")
_ESCAPED_BREAK = ascii(BREAK)[1:-1]  # what a template makes of it by printing a whole object
_TAG = re.compile(r"<.+>|\[.+\]")
_BARRED_TAG = re.compile("<[|｜].+[|｜]>")
_REMEDY = "Use --raw to give the model the prompt as it is."


Objects = list[dict[str, Any]]


class TemplateError(NtxError):
    """`cause` completes "the template ...", for callers that have a remedy of their own."""

    def __init__(self, name: str, cause: str, remedy: str = _REMEDY) -> None:
        super().__init__(f"{name} {cause}. {remedy}")
        self.cause = cause

    def __reduce__(self) -> tuple[type[NtxError], tuple[str]]:
        return NtxError, (str(self),)


class Guarded(str):
    """Reaches the template as it is. Whatever a user wrote in it must have been through `as_text`."""


class ChatTemplate:
    """Each call ends the conversation with the opening of the assistant's turn. Threads may share one."""

    def __init__(self, file: GGUFFile, tokenizer: Tokenizer, source: str) -> None:
        self._name = f"the chat template in {file.path}"
        if "messages" not in source:
            raise TemplateError(self._name, f"never reads the messages: it starts {source[:40]!r}")
        self.source, self.channels = source, uses_harmony(source, tokenizer)
        self._tokenizer = tokenizer
        self._process = TemplateProcess(source)
        texts, roles = tokenizer.vocabulary.texts, tokenizer.vocabulary.roles
        self._variables = {
            name: texts[roles[role]] for name, role in _TOKEN_VARIABLES.items() if role in roles
        }
        # Some files mark turns with tokens that are typed as user-defined, not as control.
        defined = tokenizer.specials.user_defined
        control = tokenizer.specials.control.union(filter(_BARRED_TAG.fullmatch, defined))
        self._control = _Guard(control)
        self._markers = _Guard(
            control | {text for text in defined if _TAG.fullmatch(text) and text in source}
        )

    def render(
        self, messages: Objects, tools: Objects | None = None, variables: Mapping[str, Any] = {}
    ) -> str:
        """The prompt as text, where a special token and a message that quotes one look the same."""
        conversation = {"messages": messages, "tools": tools, "add_generation_prompt": True}
        reply = self._process.render(
            {"documents": None, **variables, **self._variables, **conversation}
        )
        if "refused" in reply:
            cause = f"refuses these messages: {reply['refused']!r}"
            raise TemplateError(self._name, cause, "Change them, or use --raw.")
        if not reply.get("text"):
            raise TemplateError(self._name, f"failed: {reply.get('failed', 'it wrote nothing')}")
        return reply["text"]

    def guarded(
        self, messages: Objects, tools: Objects | None = None, variables: Mapping[str, Any] = {}
    ) -> str:
        """The prompt for `Tokenizer.encode_with_breaks`. Only the template can write control tokens in it."""
        values = {
            name: self._markers.keep(value, free_text=True) for name, value in variables.items()
        }
        messages = list(map(with_thinking, messages)) if self.channels else messages
        text = self.render(
            [self._guard(message) for message in messages], self._markers.keep(tools), values
        )
        return text.replace(_ESCAPED_BREAK, BREAK)

    def encode(self, messages: Objects, variables: Mapping[str, Any] = {}) -> list[int]:
        return self._tokenizer.encode_with_breaks(self.guarded(messages, None, variables))

    def as_text(self, text: str) -> str:
        return str(self._markers.keep(text, free_text=True))

    def _guard(self, message: dict[str, Any]) -> Any:
        guarded = self._markers.keep(message)
        # The model itself writes user-defined tokens such as </think>, and templates look for them in its turns.
        if message.get("role") == "assistant" and "content" in message:
            guarded["content"] = self._control.keep(message["content"], free_text=True)
        return guarded


def load_chat_template(
    file: GGUFFile, tokenizer: Tokenizer, variant: str = ""
) -> ChatTemplate | None:
    """Some files have further templates by name, such as the variant `tool_use`."""
    source = file.string(f"tokenizer.chat_template.{variant}".rstrip("."), "")
    return ChatTemplate(file, tokenizer, source) if source.strip() else None


class _Guard:
    """Keeps some special tokens as text, in every string of a JSON value."""

    def __init__(self, specials: frozenset[str]) -> None:
        self._specials = specials | {_ESCAPED_BREAK}
        self._starts = {special[0] for special in self._specials}

    def keep(self, value: Any, free_text: bool = False) -> Any:
        if isinstance(value, str):
            return (
                value if isinstance(value, Guarded) else self._break(well_formed(value), free_text)
            )
        if isinstance(value, list | tuple):
            return [self.keep(item, free_text) for item in value]
        if isinstance(value, dict):
            return {
                self.keep(key): self.keep(item, key in _FREE_TEXT_KEYS)
                for key, item in value.items()
            }
        return value

    def _break(self, text: str, free_text: bool) -> str:
        if not any(start in text for start in self._starts):
            return text
        text = break_specials(text, self._specials)
        return break_unfinished_special(text, self._specials) if free_text else text

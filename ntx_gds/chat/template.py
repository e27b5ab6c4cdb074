"""Turns a conversation into token ids, with the chat template in the model's file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ntx_gds.chat.escaper import EscapedText, Escaper, restore_breaks
from ntx_gds.chat.harmony import uses_harmony
from ntx_gds.chat.harmony_messages import to_harmony_message
from ntx_gds.chat.reasoning import THINK_CLOSE, THINK_OPEN, ReplyPart
from ntx_gds.chat.template_process import TemplateProcess
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.tokenizer.context_limit import ContextLimit
from ntx_gds.tokenizer.tokenizer import Tokenizer

# Each of these template variables holds the text of the token with that role.
_TOKEN_VARIABLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}
RESERVED_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt", *_TOKEN_VARIABLES})

_TAG = re.compile(r"<.+>|\[.+\]")
_BARRED_TAG = re.compile("<[|｜].+[|｜]>")
# This marks where a continued message ends. It is a lone surrogate, which no escaped text holds.
_CUT = "\udbff"
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_FIELDS_OF_PART = {"content": ("content",), "reasoning": _REASONING_FIELDS}
_DEFAULT_REMEDY = "Use --raw to give the model the prompt as it is."

JsonObjects = list[dict[str, Any]]  # JSON objects, such as messages or tools


class TemplateFile(NamedTuple):
    """Holds a user's chat template, which takes the place of all that the model's file has."""

    path: Path
    source: str


class TemplateError(NtxError):
    """Reports that a chat template cannot render a conversation.

    `cause` completes the sentence "the template ...", for callers that have a remedy of their own.
    """

    def __init__(self, name: str, cause: str, remedy: str = _DEFAULT_REMEDY) -> None:
        super().__init__(f"{name} {cause}. {remedy}")
        self.cause = cause

    def __reduce__(self) -> tuple[type[NtxError], tuple[str]]:
        # By default, unpickling would call the constructor with the message alone, and fail.
        return NtxError, (str(self),)


class ChatTemplate:
    """Renders conversations, each ending where the assistant is to write.

    Rendering blocks on another process. Threads may share a template.
    """

    def __init__(self, path: Path, tokenizer: Tokenizer, source: str) -> None:
        self._name = f"the chat template in {path}"
        if "messages" not in source:
            raise TemplateError(self._name, f"never reads the messages: it starts {source[:40]!r}")
        self.source = source
        self.uses_harmony = uses_harmony(source, tokenizer)
        self._tokenizer = tokenizer
        self._process = TemplateProcess(source)

        vocabulary = tokenizer.vocabulary
        self._token_variables = {}
        for name, role in _TOKEN_VARIABLES.items():
            if role in vocabulary.roles:
                self._token_variables[name] = vocabulary.texts[vocabulary.roles[role]]

        # Some files mark turns with tokens that are typed as user-defined, not as control.
        user_defined = tokenizer.specials.user_defined
        barred_tags = {text for text in user_defined if _BARRED_TAG.fullmatch(text)}
        template_tags = {text for text in user_defined if _TAG.fullmatch(text) and text in source}
        control_tokens = tokenizer.specials.control | barred_tags
        self._control_escaper = Escaper(control_tokens)
        # Templates cut messages at the reasoning tags, whether or not they are special tokens.
        reasoning_tags = {tag for tag in (THINK_OPEN, THINK_CLOSE) if tag in source}
        self._answer_escaper = Escaper(control_tokens | reasoning_tags)
        self._escaper = Escaper(control_tokens | reasoning_tags | template_tags)
        self._reasoning_aliases = [
            field for field in _REASONING_FIELDS[1:] if re.search(rf"""[.'"]{field}\b""", source)
        ]

    def render(
        self,
        messages: JsonObjects,
        tools: JsonObjects | None = None,
        variables: Mapping[str, Any] = {},
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """Returns the prompt as plain text, where a quoted special token looks like a real one."""
        context = {
            "documents": None,
            **variables,
            **self._token_variables,
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        reply = self._process.render(context)
        if "refused" in reply:
            cause = f"refuses these messages: {reply['refused']!r}"
            raise TemplateError(self._name, cause, "Change them, or use --raw.")
        if not reply.get("text"):
            problem = reply.get("failed", "it wrote nothing")
            raise TemplateError(self._name, f"failed: {problem}")
        return reply["text"]

    def render_escaped(
        self,
        messages: JsonObjects,
        tools: JsonObjects | None = None,
        variables: Mapping[str, Any] = {},
    ) -> str:
        """Renders the prompt with its inputs escaped, so only the template writes control tokens.

        The result is for `Tokenizer.encode_with_breaks`.
        """
        prompt = self.render(
            self._escape_messages(messages),
            self._escaper.escape(tools),
            self._escape_variables(variables),
        )
        return restore_breaks(prompt)

    def render_unfinished(
        self,
        messages: JsonObjects,
        tools: JsonObjects | None,
        variables: Mapping[str, Any],
        part: ReplyPart,
    ) -> str | None:
        """Renders as `render_escaped` does, but stops at the end of a part of the last message.

        It returns None if the template does not write that part.
        """
        *earlier, last = self._escape_messages(messages)
        marked = {key: last[key] + _CUT for key in _FIELDS_OF_PART[part] if key in last}
        prompt = self.render(
            [*earlier, last | marked],
            self._escaper.escape(tools),
            self._escape_variables(variables),
            add_generation_prompt=False,
        )
        before_cut, cut, _ = prompt.partition(_CUT)
        return restore_breaks(before_cut) if cut else None

    def encode(
        self,
        messages: JsonObjects,
        variables: Mapping[str, Any] = {},
        limit: ContextLimit | None = None,
    ) -> list[int]:
        """Returns the prompt's token ids. Special tokens in the messages stay text."""
        prompt = self.render_escaped(messages, None, variables)
        return self._tokenizer.encode_with_breaks(prompt, limit)

    def escape(self, text: str) -> str:
        """Escapes the special tokens in a user's text, so that they are encoded as text."""
        return str(self._escaper.escape(text, free_text=True))

    def escape_answer(self, message: dict[str, Any]) -> EscapedText:
        """Escapes the content of an assistant's message, whose reasoning tags may be quotations.

        A template takes all that is before a `</think>` for reasoning, and may drop it. So only a
        block that opens the content keeps its tags.
        """
        content = message["content"]
        block = ""
        if content.lstrip().startswith(THINK_OPEN) and not message.get("reasoning_content"):
            reasoning, closing_tag, content = content.partition(THINK_CLOSE)
            block = self._control_escaper.escape(reasoning + closing_tag, free_text=True)
        return EscapedText(block + self._answer_escaper.escape(content, free_text=True))

    def _escape_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: self._escaper.escape(value, free_text=True) for name, value in variables.items()
        }

    def _escape_messages(self, messages: JsonObjects) -> JsonObjects:
        if self.uses_harmony:
            messages = [to_harmony_message(message) for message in messages]
        return [self._escape_message(message) for message in messages]

    def _escape_message(self, message: dict[str, Any]) -> Any:
        if message.get("role") != "assistant" or "content" not in message:
            return self._escaper.escape(message)
        escaped = self._escaper.escape(message | {"content": ""})
        # The model itself writes user-defined tokens such as </think>, and templates look for
        # them in its turns.
        escaped["content"] = self._control_escaper.escape(message["content"], free_text=True)
        if "reasoning_content" in message:
            reasoning = self._answer_escaper.escape(message["reasoning_content"], free_text=True)
            escaped["reasoning_content"] = reasoning
            for alias in self._reasoning_aliases:
                escaped.setdefault(alias, reasoning)
        return escaped


def load_chat_template(
    file: GGUFFile, tokenizer: Tokenizer, variant: str = ""
) -> ChatTemplate | None:
    """Returns the file's chat template, or None if it has none.

    Some files have further templates by name, such as the variant `tool_use`.
    """
    key = f"tokenizer.chat_template.{variant}".rstrip(".")
    source = file.string(key, "")
    if not source.strip():
        return None
    return ChatTemplate(file.path, tokenizer, source)

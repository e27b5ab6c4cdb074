"""Turns a request's body into generations for one model."""

import os
from pathlib import Path

from ntx_gds.chat.template import ChatTemplate, TemplateError, load_chat_template
from ntx_gds.errors import NtxError
from ntx_gds.protocol.body import checked
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.chat import Chat
from ntx_gds.protocol.openai.completions import Completions
from ntx_gds.protocol.openai.request import ChatRequest, CompletionRequest
from ntx_gds.protocol.openai.response import ResponseBuilder
from ntx_gds.protocol.openai.unsupported import CHAT_ONLY, COMPLETION_ONLY, refuse_unsupported
from ntx_gds.protocol.prompts import Prompts
from ntx_gds.protocol.tools.tool_choice import offers_tools
from ntx_gds.runtime import Runtime

CHAT_URL, COMPLETIONS_URL = "/v1/chat/completions", "/v1/completions"


class Responder:
    """Making one reads the tokenizer, but no weights. Threads may share one."""

    def __init__(self, runtime: Runtime) -> None:
        self.model_name = _model_name(runtime)
        self._tokenizer, self._no_chat = runtime.tokenizer, "is missing from its file"
        self._prompts = Prompts(self._tokenizer, runtime.settings.context)
        self._completions = Completions(self._tokenizer, self._prompts)
        self._chat = self._tool_chat = None
        try:
            self._chat = self._chat_with(runtime.template)
            self._tool_chat = self._chat_with(
                load_chat_template(runtime.model.file, self._tokenizer, "tool_use")
            )
        except TemplateError as error:
            self._no_chat = error.cause

    def accept(self, url: str, body: object) -> ResponseBuilder:
        """Blocks while it renders, tokenises and compiles."""
        if url not in (CHAT_URL, COMPLETIONS_URL):
            raise RequestError(
                f"The url {url!r:.80} is not known. Use {CHAT_URL} or {COMPLETIONS_URL}.",
                404,
                "url",
            )
        try:
            return (
                self._accept_chat(checked(body))
                if url == CHAT_URL
                else self._accept_completion(checked(body))
            )
        except RequestError:
            raise
        except NtxError as error:  # text that the tokenizer cannot spell
            raise RequestError(str(error)) from error

    def _accept_chat(self, body: object) -> ResponseBuilder:
        refuse_unsupported(body, COMPLETIONS_URL, COMPLETION_ONLY)
        request = ChatRequest.parse(body)
        self._prompts.check_ids(map(int, request.logit_bias), "logit_bias")
        chat = self._tool_chat if self._tool_chat and offers_tools(request) else self._chat
        if chat is None:
            raise RequestError(
                f"The model's chat template {self._no_chat}. Use {COMPLETIONS_URL}.",
                param="messages",
            )
        return ResponseBuilder(request, self.model_name, chat.choices(request))

    def _accept_completion(self, body: object) -> ResponseBuilder:
        refuse_unsupported(body, CHAT_URL, CHAT_ONLY)
        request = CompletionRequest.parse(body)
        self._prompts.check_ids(map(int, request.logit_bias), "logit_bias")
        return ResponseBuilder(request, self.model_name, self._completions.choices(request))

    def _chat_with(self, template: ChatTemplate | None) -> Chat | None:
        return Chat(template, self._tokenizer, self._prompts) if template else None


def _model_name(runtime: Runtime) -> str:
    """A hub name as it was given. Of a path only the last part, which tells a client nothing about the machine."""
    given = Path(runtime.settings.model).expanduser()
    name = (
        given.absolute().name.removesuffix(".gguf")
        if os.path.exists(given)
        else runtime.settings.model
    )
    return name.encode(errors="replace").decode()

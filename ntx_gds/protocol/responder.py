"""This module is the package's entry point. It gives a request's body to its route's adapter."""

from ntx_gds.errors import NtxError
from ntx_gds.protocol.anthropic.endpoints import CountTokensEndpoint, MessagesEndpoint
from ntx_gds.protocol.defaults import RequestDefaults
from ntx_gds.protocol.endpoint import Endpoint
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.llama_cpp.completion import InfillEndpoint, NativeCompletionEndpoint
from ntx_gds.protocol.llama_cpp.tokens import (
    ApplyTemplateEndpoint,
    DetokenizeEndpoint,
    TokenizeEndpoint,
)
from ntx_gds.protocol.openai.chat import ChatEndpoint
from ntx_gds.protocol.openai.completions import CompletionsEndpoint
from ntx_gds.protocol.request import Json
from ntx_gds.protocol.response import ResponseBuilder
from ntx_gds.protocol.responses.endpoints import InputTokensEndpoint, ResponsesEndpoint
from ntx_gds.protocol.served_model import ServedModel
from ntx_gds.protocol.validation.body import sanitize_json
from ntx_gds.protocol.validation.lacking_samplers import LackingSamplers
from ntx_gds.runtime import Runtime

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"
MESSAGES_URL = "/v1/messages"
COUNT_TOKENS_URL = "/v1/messages/count_tokens"
RESPONSES_URL = "/v1/responses"

# The server has a POST route for each of these, with and without `/v1`.
ENDPOINTS: dict[str, type[Endpoint]] = {
    CHAT_URL: ChatEndpoint,
    COMPLETIONS_URL: CompletionsEndpoint,
    RESPONSES_URL: ResponsesEndpoint,
    "/v1/responses/input_tokens": InputTokensEndpoint,
    "/completion": NativeCompletionEndpoint,
    "/infill": InfillEndpoint,
    "/tokenize": TokenizeEndpoint,
    "/detokenize": DetokenizeEndpoint,
    "/apply-template": ApplyTemplateEndpoint,
    MESSAGES_URL: MessagesEndpoint,
    COUNT_TOKENS_URL: CountTokensEndpoint,
}

_NO_DEFAULTS = RequestDefaults()


class Responder:
    """Accepts the requests of every route for one model. Threads may share one.

    Making one loads the tokenizer and the chat templates, but no weights.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.model = ServedModel(runtime)
        self._endpoints = {url: endpoint(self.model) for url, endpoint in ENDPOINTS.items()}
        self._lacking_samplers = LackingSamplers(runtime.reporter)

    def accept(
        self, url: str, body: object, defaults: RequestDefaults = _NO_DEFAULTS
    ) -> ResponseBuilder:
        """Validates a request, or raises a RequestError. The caller runs the result's generations.

        It blocks while it renders the prompt, tokenizes it and compiles any grammar.
        """
        if url not in self._endpoints:
            message = f"The url {url!r:.80} is not known. Use one of {', '.join(ENDPOINTS)}."
            raise RequestError(message, status=404, param="url")
        try:
            response = self._endpoints[url].accept(sanitize_json(body), defaults)
        except RequestError:
            raise
        except NtxError as error:  # The request has text that the tokenizer cannot spell.
            raise RequestError(str(error)) from error
        self._lacking_samplers.report(body)
        return response


def error_body(url: str, error: RequestError) -> Json:
    """Returns the body of an error in the shape of the route's API, or else in OpenAI's."""
    endpoint = MessagesEndpoint if url.startswith(MESSAGES_URL) else ENDPOINTS.get(url, Endpoint)
    return endpoint.error_body(error)

"""This module is the adapter for /v1/messages and /v1/messages/count_tokens."""

from ntx_gds.protocol.anthropic import errors
from ntx_gds.protocol.anthropic.request import MessagesBody
from ntx_gds.protocol.anthropic.response import MessageResponse
from ntx_gds.protocol.defaults import RequestDefaults
from ntx_gds.protocol.endpoint import Endpoint
from ntx_gds.protocol.errors import refuse_fields
from ntx_gds.protocol.openai.unsupported import refuse_unsupported_fields
from ntx_gds.protocol.response import ReadyResponse

_REMEDY_BY_CHAT_FIELD = {
    name: f"Use {errors.FIELD_NAMES[name]}."
    for name in ("response_format", "reasoning_effort", "max_completion_tokens")
}


class MessagesEndpoint(Endpoint):
    """Answers requests in the format of Anthropic's Messages API."""

    error_body = staticmethod(errors.error_body)

    def accept(self, body: object, defaults: RequestDefaults) -> MessageResponse:
        fields = _read_body(body)
        request = defaults.fill_chat(fields.to_request())
        with errors.rewording_errors():
            [answer] = self._model.start_chat(request)
        return MessageResponse(request, answer, self._model, stream=fields.stream)


class CountTokensEndpoint(Endpoint):
    """Counts the tokens of the prompt that the same body would have at /v1/messages."""

    error_body = staticmethod(errors.error_body)

    def accept(self, body: object, defaults: RequestDefaults) -> ReadyResponse:
        request = defaults.fill_chat(_read_body(body).to_request())
        with errors.rewording_errors():
            num_tokens = self._model.count_chat_tokens(request)
        return ReadyResponse({"input_tokens": num_tokens})


def _read_body(body: object) -> MessagesBody:
    """Validates a body. The other APIs' fields are refused if they would change the answer."""
    refuse_fields(body, _REMEDY_BY_CHAT_FIELD, where=" here")
    with errors.rewording_errors():
        refuse_unsupported_fields(body)
    return MessagesBody.parse(body)

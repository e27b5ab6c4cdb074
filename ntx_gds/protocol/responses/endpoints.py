"""This module holds the adapters for /v1/responses and /v1/responses/input_tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from ntx_gds.protocol.defaults import RequestDefaults
from ntx_gds.protocol.endpoint import Endpoint
from ntx_gds.protocol.errors import RequestError, refuse_fields
from ntx_gds.protocol.formatting.sse import encode_json
from ntx_gds.protocol.openai.unsupported import refuse_unsupported_fields
from ntx_gds.protocol.request import ChatRequest, Json
from ntx_gds.protocol.response import ReadyResponse
from ntx_gds.protocol.response_store import ResponseStore
from ntx_gds.protocol.responses.input_items import ToolsItem, parse_items
from ntx_gds.protocol.responses.request import ResponsesBody
from ntx_gds.protocol.responses.response import ItemsResponse
from ntx_gds.protocol.responses.stored import earlier_items, resolve_references, save_response
from ntx_gds.protocol.responses.tools import Toolbox

_REMEDY_BY_UNSUPPORTED_FIELD = {
    "background": "Remove it, and set stream to true to follow a long answer.",
    "conversation": "Use previous_response_id, or send the whole conversation in input.",
    "prompt": "The server stores no prompts. Use instructions and input.",
}
# The shared code names the chat API's fields in its errors. These are their names here.
_OWN_FIELD_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "max_completion_tokens": "max_output_tokens",
}
_REMEDY_BY_CHAT_FIELD = {name: f"Use {own}." for name, own in _OWN_FIELD_NAMES.items()}


class ResponsesEndpoint(Endpoint):
    """Answers OpenAI's requests for a response."""

    def accept(self, body: object, defaults: RequestDefaults) -> ItemsResponse:
        store = self._model.response_store
        fields, new_items, toolbox, request = _read_request(body, store)
        with _naming_own_fields():
            (answer,) = self._model.start_chat(defaults.fill_chat(request))
        save = None
        if fields.store:
            save = partial(save_response, store, encoded_input=encode_json(new_items))
        return ItemsResponse(fields, toolbox, answer, self._model.name, save)


class InputTokensEndpoint(Endpoint):
    """Counts the tokens of the prompt that the same body would give /v1/responses."""

    def accept(self, body: object, defaults: RequestDefaults) -> ReadyResponse:
        request = defaults.fill_chat(_read_request(body, self._model.response_store).request)
        with _naming_own_fields():
            num_tokens = self._model.count_chat_tokens(request)
        return ReadyResponse({"object": "response.input_tokens", "input_tokens": num_tokens})


class _Request(NamedTuple):
    fields: ResponsesBody
    new_items: list[Json]  # These are the request's own items, with no references.
    toolbox: Toolbox
    request: ChatRequest


def _read_request(body: object, store: ResponseStore) -> _Request:
    _refuse_unsupported_fields(body)
    fields = ResponsesBody.parse(body)
    earlier = earlier_items(store, fields.previous_response_id)
    new_items = resolve_references(store, fields.input)
    items = parse_items(earlier) + parse_items(new_items)
    toolbox = Toolbox(fields.tools)
    for item in items:
        if isinstance(item, ToolsItem):
            toolbox.add(item.tools, were_found=bool(item.call_id))
    return _Request(fields, new_items, toolbox, fields.to_request(items, toolbox))


def _refuse_unsupported_fields(body: object) -> None:
    refuse_fields(body, _REMEDY_BY_UNSUPPORTED_FIELD)
    refuse_fields(body, _REMEDY_BY_CHAT_FIELD, where=" here")
    with _naming_own_fields():
        refuse_unsupported_fields(body)


@contextmanager
def _naming_own_fields() -> Iterator[None]:
    """Rewords an error of the shared code."""
    try:
        yield
    except RequestError as error:
        raise error.with_field_names(_OWN_FIELD_NAMES) from None

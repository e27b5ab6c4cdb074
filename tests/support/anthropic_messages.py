"""These functions send requests to /v1/messages with no server, and check every response."""

import json

import anthropic
import httpx2
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta import BetaMessage
from pydantic import TypeAdapter

from ntx_gds.protocol.anthropic.response import PING
from ntx_gds.protocol.responder import MESSAGES_URL
from tests.support.chat_models import say_tokens, user

_EVENT = TypeAdapter(RawMessageStreamEvent)


def accept(model, url=MESSAGES_URL, **body):
    return model.responder.accept(url, {"messages": user(), "max_tokens": 1000} | body)


def prompt_ids(model, **body):
    return accept(model, **body).generations[0].token_ids


def says(model, text, tokens_per_read=1, **body):
    """Returns the response when the likeliest tokens spell `text`, and then end the turn.

    It checks the official package's types, and that its sum of the stream is the whole response.
    """
    builder = accept(model, temperature=0, **body)
    events = builder.chunks()
    for position, _ in enumerate(say_tokens(model, builder, text)):
        if position % tokens_per_read == 0 or builder.finished:
            events += builder.chunks()
        events += builder.break_long_silence()
    assert builder.chunks() == []

    response = json.loads(json.dumps(builder.whole_response(), allow_nan=False))
    Message.model_validate(response, strict=True)
    BetaMessage.model_validate(response, strict=True)
    _check_events(events)
    wire = b"".join(PING + builder.encode_chunk(event) for event in events)
    summed = read_stream(wire).model_dump(exclude_none=True)
    assert summed == {key: value for key, value in response.items() if _is_summed(key, value)}
    return response


def read_stream(wire):
    """Returns the message that the official package makes of a stream's bytes."""
    response = httpx2.Response(200, content=wire, headers={"content-type": "text/event-stream"})
    transport = httpx2.MockTransport(lambda request: response)
    client = anthropic.Anthropic(api_key="none", http_client=httpx2.Client(transport=transport))
    with client, client.messages.stream(model="any", max_tokens=1, messages=user()) as stream:
        return stream.get_final_message()


def _is_summed(key, value):
    return key != "timings" and value is not None


def _check_events(events):
    for event in events:
        _EVENT.validate_python(event, strict=True)
    first, *block_events, delta, last = events
    assert [first["type"], delta["type"]] == ["message_start", "message_delta"]
    assert last == {"type": "message_stop"}

    num_stopped = 0
    is_open = False
    for event in block_events:
        assert event["index"] == num_stopped
        assert is_open != (event["type"] == "content_block_start")
        is_open = event["type"] != "content_block_stop"
        num_stopped += not is_open
    assert not is_open

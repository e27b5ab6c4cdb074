"""These helpers send requests to /v1/responses, and check every answer with the openai package."""

import json

import openai
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from ntx_gds.protocol.responder import RESPONSES_URL
from tests.support.chat_models import FAMILIES, Family, say_tokens

_EVENT = TypeAdapter(ResponseStreamEvent)

# This model's template writes past reasoning, and repeats a past answer to the letter.
REASONER = Family(
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id }}\n"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}"
    '<tool_call>{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant\n<think>"
    "{% if enable_thinking is false %}</think>{% endif %}",
    user_defined=FAMILIES["hermes"].user_defined,
)


def function(name, **properties):
    """Returns a function tool, whose required parameters have the given types."""
    schemas = {key: {"type": value} for key, value in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(properties)}
    return {"type": "function", "name": name, "parameters": parameters}


def write_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def accept(model, **body):
    return model.responder.accept(RESPONSES_URL, {"input": "Hi"} | body)


def prompt_ids(model, **body):
    return accept(model, **body).generations[0].token_ids


def prompt(model, **body):
    """Returns a request's prompt as text, with its special tokens."""
    texts = model.tokenizer.vocabulary.texts
    token_ids = prompt_ids(model, **body)
    return b"".join(model.tokenizer.piece(i) or texts[i].encode() for i in token_ids).decode()


def says(model, text, /, tokens_per_read=1, **body):
    """Returns the checked response when the model says `text`, with its `events` added."""
    builder = accept(model, temperature=0, **{"max_output_tokens": 500} | body)
    stream = b""
    for position, _ in enumerate(say_tokens(model, builder, text)):
        if position % tokens_per_read == 0:
            stream += b"".join(map(builder.encode_chunk, builder.chunks()))
        if position % 7 == 3 and not builder.finished:
            stream += builder.encode_keep_alive()
    stream += b"".join(map(builder.encode_chunk, builder.chunks()))
    assert builder.chunks() == []

    events = parse_stream(stream.decode())
    response = json.loads(json.dumps(builder.whole_response()))
    Response.model_validate(response, strict=True)
    assert events[-1]["type"] == f"response.{response['status']}"
    assert events[-1]["response"] == response
    assert _add_up(events) == response["output"]
    return response | {"events": events}


def parse_stream(text):
    """Returns a stream's events, after checking their names, numbers, types and order."""
    assert text.endswith("\n\n")
    events = []
    state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    for number, block in enumerate(text.removesuffix("\n\n").split("\n\n")):
        name_line, data_line = block.split("\n")
        event = json.loads(data_line.removeprefix("data: "))
        assert name_line == f"event: {event['type']}"
        assert event["sequence_number"] == number
        state.handle_event(_EVENT.validate_python(event, strict=True))
        events.append(event)
    return events


def _add_up(events):
    """Builds the items from the deltas. Returns those that are done, which must match them."""
    items = []
    done = []
    for event in json.loads(json.dumps(events)):
        name = event["type"].removeprefix("response.")
        if name == "output_item.added":
            assert event["output_index"] == len(items)
            items.append(event["item"])
        elif name == "in_progress":
            assert list(map(_texts, event["response"]["output"])) == list(map(_texts, items))
        elif name == "output_item.done":
            assert _texts(event["item"]) == _texts(items[event["output_index"]])
            done.append(event["item"])
        elif "item_id" in event:
            assert (event["item_id"], event["output_index"]) == (items[-1]["id"], len(items) - 1)
            _apply(items[-1], name, event)
    return done


def _apply(item, name, event):
    subject, stage = name.split(".")
    parts = item.get("summary" if "summary_index" in event else "content")
    if subject.endswith("_part"):
        if stage == "added":
            parts.append(event["part"])
        assert parts[-1]["text"] == event["part"]["text"]
        return
    key = subject.rpartition("_")[2]  # This is `text`, `arguments` or `input`.
    target = parts[-1] if key == "text" else item
    if stage == "delta":
        target[key] += event["delta"]
    else:
        assert target[key] == event[key]


def _texts(item):
    """Returns what events build of an item. A search's arguments have no events."""
    parts = [[part["text"] for part in item.get(key, [])] for key in ("content", "summary")]
    arguments = item["arguments"] if item["type"] == "function_call" else None
    return item["id"], parts, arguments, item.get("input")

"""These tests drive /v1/responses on a real server with the official openai package."""

import json
from contextlib import closing

import openai
import pydantic
import pytest

from ntx_gds.kvcache.pages import PAGE_SIZE
from tests.support.responses_api import REASONER, function, parse_stream, write_call
from tests.support.scripted_server import ScriptedServer
from tests.support.server import JSON

KEY = "secret"
TOOLS = [function("read", path="string"), {"type": "web_search"}]


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("responses")
    limits = {"KEEP_ALIVE_S": 0.002}  # Keep-alives then race with the output.
    with closing(ScriptedServer(folder, REASONER, context=2048, limits=limits, key=KEY)) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.reset()
    return shared_server


@pytest.mark.parametrize("store", [False, True])
def test_a_streamed_round_of_tool_use_reuses_the_prefix(server, store):
    server.say("Look.</think>Reading." + write_call("read", path="a.txt"), "Easy.</think>Red.")
    fields = {"model": "any", "tools": TOOLS, "store": store, "instructions": f"Case {store}."}
    question = {"role": "user", "content": "What colour is in a.txt?"}
    with server.client.responses.stream(input=[question], **fields) as stream:
        deltas = [event.delta for event in stream if event.type.endswith("arguments.delta")]
        first = stream.get_final_response()
    call = first.output[-1]
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    assert json.loads("".join(deltas)) == json.loads(call.arguments) == {"path": "a.txt"}

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "red"}
    history = {"input": [question, *first.output, result]}
    if store:
        history = {"input": [result], "previous_response_id": first.id}
    with server.client.responses.stream(**history, **fields) as stream:
        second = stream.get_final_response()
    assert second.output_text == "Red."

    earlier, later = server.turns
    reusable = earlier.prompt_ids + earlier.answer_ids[: first.usage.output_tokens]
    assert later.prompt_ids[: len(reusable)] == reusable
    assert second.usage.input_tokens_details.cached_tokens >= len(reusable) - PAGE_SIZE
    del fields["store"]
    counted = server.client.responses.input_tokens.count(**history, **fields)
    assert counted.input_tokens == second.usage.input_tokens


def test_an_answer_is_parsed_into_a_model(server):
    class Colour(pydantic.BaseModel):
        name: str

    server.say('</think>{"name": "red"}')
    response = server.client.responses.parse(model="any", input="Colour?", text_format=Colour)
    assert response.output_parsed == Colour(name="red")


def test_a_stored_response_can_be_read_and_deleted_with_the_key(server):
    responses = server.client.responses
    server.say("</think>Hello.")
    created = responses.create(model="any", input="Hi")
    for method in ("GET", "DELETE"):
        assert server.request(method, f"/v1/responses/{created.id}", headers={})[0] == 401
    assert responses.retrieve(created.id) == created

    responses.delete(created.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(created.id)
    with pytest.raises(openai.BadRequestError) as caught:
        responses.create(model="any", input="More", previous_response_id=created.id)
    assert caught.value.code == "previous_response_not_found"


def test_keep_alives_are_numbered_events(server):
    server.say("</think>" + "Some words. " * 20)
    body = json.dumps({"input": "A long prompt. " * 100, "stream": True})
    status, text = server.request("POST", "/responses", body, JSON | {"x-api-key": KEY})
    names = [event["type"] for event in parse_stream(text)]
    assert (status, names[-1]) == (200, "response.completed")
    assert names.count("response.in_progress") > 1


def test_an_overflow_has_the_code_on_which_agents_compact(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.responses.create(model="any", input="word " * 2000, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")

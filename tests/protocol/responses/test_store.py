"""These tests check `previous_response_id`, references to items, and the bounds of the store."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.response_store import ResponseStore, StoredResponse
from ntx_gds.protocol.responses import stored
from tests.support.chat_models import say_tokens
from tests.support.responses_api import accept, prompt, says


def entry(name, previous=None, num_bytes=10):
    output = {f"item_{name}": b"x" * num_bytes}
    return StoredResponse(id=name, previous_id=previous, input=b"", output=output, fields=b"")


def test_a_chain_keeps_the_turns_but_not_the_instructions(model):
    first = says(model, "a</think>One.", instructions="Be brief.")
    second = says(model, "b</think>Two.", input="More", previous_response_id=first["id"])
    items = [
        {"role": "user", "content": "Hi"},
        *first["output"],
        {"role": "user", "content": "More"},
        *second["output"],
        {"role": "user", "content": "Hi"},
    ]
    assert prompt(model, previous_response_id=second["id"]) == prompt(model, input=items)


def test_each_turn_of_a_chain_takes_the_same_room(model):
    store = model.responder.model.response_store
    response = says(model, "</think>Ok.")
    sizes = []
    for _ in range(12):
        response = says(model, "</think>Ok.", input="x" * 100, previous_response_id=response["id"])
        sizes.append(store.get(response["id"]).num_bytes)
    assert max(sizes) - min(sizes) < 100  # Only the digits of the counts and timings differ.


def test_a_response_is_stored_before_its_last_event_is_given_out(model):
    builder = accept(model, temperature=0, stream=True)
    list(say_tokens(model, builder, "</think>Ok."))
    response = builder.chunks()[-1]["response"]
    assert stored.get_response(model.responder.model.response_store, response["id"]) == response


def test_store_false_keeps_nothing(model):
    store = model.responder.model.response_store
    bytes_before = store.num_bytes
    response = says(model, "</think>Ok.", store=False)
    assert store.num_bytes == bytes_before

    with pytest.raises(RequestError, match="not found") as caught:
        accept(model, previous_response_id=response["id"])
    error = caught.value
    assert (error.status, error.param) == (400, "previous_response_id")
    assert error.code == "previous_response_not_found"
    with pytest.raises(RequestError, match="not found") as caught:
        accept(model, input=[{"type": "item_reference", "id": response["output"][0]["id"]}])
    assert (caught.value.status, caught.value.param) == (404, "input[0].id")


def test_references_cannot_multiply_without_bound(model, monkeypatch):
    monkeypatch.setattr(stored, "MAX_REFERENCED_BYTES", 1000)
    (message,) = says(model, "</think>Ok.")["output"]
    with pytest.raises(RequestError, match="refers to over"):
        accept(model, input=[{"id": message["id"]}] * 100)


@pytest.mark.parametrize("bound", [{"max_bytes": 30}, {"max_responses": 3}])
def test_eviction_spares_the_start_of_a_conversation_that_goes_on(bound):
    store = ResponseStore(**bound)
    for response in (entry("a"), entry("other"), entry("b", "a"), entry("c", "b")):
        store.add(response)
    assert [response.id for response in store.chain("c")] == ["a", "b", "c"]
    assert (store.get("other"), store.output_item("item_other")) == (None, None)
    assert store.num_bytes == 30


def test_a_response_larger_than_the_store_evicts_nothing():
    store = ResponseStore(max_bytes=30)
    store.add(entry("a"))
    store.add(entry("huge", num_bytes=31))
    assert store.get("a") and not store.get("huge")


def test_a_chain_that_has_lost_a_turn_is_not_found():
    store = ResponseStore()
    store.add(entry("a"))
    store.add(entry("b", "a"))
    assert store.delete("a") and not store.delete("a")
    assert store.chain("b") is None


def test_threads_may_share_a_store():
    store = ResponseStore(max_responses=20)

    def converse(name):
        for turn in range(300):
            store.add(entry(f"{name}{turn}", f"{name}{turn - 1}" if turn % 5 else None))
            store.chain(f"{name}{turn}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, "abcd"))
    assert store.num_bytes == 20 * 10
